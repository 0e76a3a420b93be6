#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <string>
#include <tuple>
#include <vector>

#include "whynan/health/cpu/kernels.h"
#include "whynan/health/scan.h"

// For tests: the answer that the kernels must give, worked out in the plainest way.
namespace whynan::testing {

inline std::vector<long double> values_of(DType dtype, const void* data, int64_t count) {
  const DTypeInfo& part = info(info(dtype).part);
  std::vector<long double> values(count * info(dtype).size / part.size);
  for (size_t i = 0; i < values.size(); ++i) {
    const std::byte* at = static_cast<const std::byte*>(data) + i * part.size;
    values[i] = load_element(part.part, at);
    if (dtype == DType::kInt64 || dtype == DType::kUInt64) {
      uint64_t bits = 0;
      std::memcpy(&bits, at, sizeof bits);
      values[i] = static_cast<long double>(bits) - (values[i] < 0 ? 0x1p64L : 0);
    }
  }
  return values;
}

inline Health plain_loop(DType dtype, const void* data, int64_t count) {
  Health health{.known = Health::kAll};
  std::vector<long double> finite;
  long double min = std::numeric_limits<long double>::infinity();
  long double max = -min;
  for (const long double value : values_of(dtype, data, count)) {
    ++health.count;
    if (!std::isfinite(value)) {
      ++(std::isnan(value) ? health.nan : value < 0 ? health.neg_inf : health.pos_inf);
      continue;
    }
    ++(value < 0 ? health.negative : value > 0 ? health.positive : health.zero);
    health.subnormal += value != 0 && std::abs(value) < info(dtype).smallest_normal;
    min = std::min(min, value);
    max = std::max(max, value);
    finite.push_back(value);
  }
  health.has_nan = health.nan > 0;
  health.has_neg_inf = health.neg_inf > 0;
  health.has_pos_inf = health.pos_inf > 0;
  health.min = static_cast<double>(min);
  health.max = static_cast<double>(max);
  if (finite.empty()) return health;
  health.largest = std::max(-health.min, health.max);
  health.min_remainder = static_cast<int32_t>(min - health.min);
  health.max_remainder = static_cast<int32_t>(max - health.max);
  long double above_min = 0;
  for (const long double value : finite) above_min += value - min;
  above_min /= static_cast<long double>(finite.size());
  for (const long double value : finite) health.m2 += (value - min - above_min) * (value - min - above_min);
  health.mean = static_cast<double>(min + above_min);
  return health;
}

inline auto checked_fields(const Health& h) {
  return std::tuple(h.count, h.has_nan, h.has_neg_inf, h.has_pos_inf, h.largest);
}

inline auto exact_fields(const Health& h) {
  return std::tuple(checked_fields(h), h.nan, h.neg_inf, h.pos_inf, h.negative, h.zero, h.positive,
                    h.subnormal, h.min, h.max, h.min_remainder, h.max_remainder);
}

inline void expect_summary(const Health& got, const Health& wanted) {
  EXPECT_EQ(got.known, Health::kAll);
  EXPECT_EQ(exact_fields(got), exact_fields(wanted));
  if (wanted.finite() == 0) {
    EXPECT_TRUE(std::isnan(got.mean) && std::isnan(got.variance()));
    return;
  }
  const long double tolerance = wanted.count <= 65536 ? 1e-8L : 1e-6L;
  const long double deviation = std::sqrt(wanted.m2 / static_cast<long double>(wanted.finite()));
  const long double mean = wanted.mean;
  const long double last_place = std::numeric_limits<double>::denorm_min();
  EXPECT_LE(std::abs(got.mean - mean), tolerance * (std::abs(mean) + deviation) + last_place);
  EXPECT_LE(std::abs(got.m2 - wanted.m2), tolerance * wanted.m2);
}

// Runs both kernels on dense data, with every instruction set that the processor has.
inline void expect_plain_loop(DType dtype, const void* data, int64_t count, const ScanOptions& options = {}) {
  const Health wanted = plain_loop(dtype, data, count);
  const TensorView tensor{data, dtype, {&count, 1}};
  static const std::vector<const cpu::Kernels*> all_kernels = cpu::available_kernels();
  for (const cpu::Kernels* kernels : all_kernels) {
    SCOPED_TRACE(::testing::Message() << count << " of " << info(dtype).name << " with " << kernels->name);
    cpu::chosen_kernels = kernels;
    EXPECT_EQ(checked_fields(check(tensor, options)), checked_fields(wanted));
    expect_summary(summarize(tensor, options), wanted);
  }
  cpu::chosen_kernels = nullptr;
}

inline std::vector<DType> all_dtypes() {
  std::vector<DType> dtypes;
  for (int number = 1; number < kDTypeCount; ++number) dtypes.push_back(static_cast<DType>(number));
  return dtypes;
}

}  // namespace whynan::testing
