#include "whynan/health/distribution.h"

#include <gtest/gtest.h>

#include <cmath>
#include <map>
#include <numeric>
#include <random>

#include "whynan/health/cpu/kernels.h"

namespace whynan {
namespace {

using Limits = std::numeric_limits<double>;

template <class Test>
void on_every_instruction_set(Test test) {
  for (const cpu::Kernels* kernels : cpu::available_kernels()) {
    SCOPED_TRACE(kernels->name);
    cpu::chosen_kernels = kernels;
    test();
  }
  cpu::chosen_kernels = nullptr;
}

std::map<int64_t, int64_t> counts_of(const Histogram& histogram) {
  std::map<int64_t, int64_t> counts;
  for (size_t i = 0; i < histogram.buckets.size(); ++i) counts[histogram.buckets[i]] = histogram.counts[i];
  return counts;
}

std::vector<double> hard_values() {
  std::vector<double> values = {
      -0.0, Limits::denorm_min(), -Limits::denorm_min(), 0x1p-40, -0x1p-40, 0x1p67, -0x1p67};
  for (const double limit : bucket_limits()) {
    values.insert(values.end(),
                  {limit, std::nextafter(limit, Limits::max()), std::nextafter(limit, Limits::lowest())});
  }
  std::mt19937_64 random(1);
  for (int i = 0; i < 70001; ++i) {
    values.push_back(std::ldexp(std::uniform_real_distribution(-1.0, 1.0)(random), i % 130 - 50));
  }
  return values;
}

TEST(Histogram, EveryValueGoesToTheFirstLimitAboveIt) {
  const std::span<const double> limits = bucket_limits();
  ASSERT_EQ(limits.size(), 1551U);
  EXPECT_EQ(limits[1549], 9.920775621859783e19);
  on_every_instruction_set([&] {
    for (const double value : hard_values()) {
      const int64_t expected = std::upper_bound(limits.begin(), limits.end() - 1, value) - limits.begin();
      if (std::abs(expected - 775) % 97 > 1 && std::bit_cast<uint64_t>(value) % 16 != 0) continue;
      ASSERT_EQ(histogram_of({&value, DType::kFloat64}).buckets, std::vector{expected}) << value;
    }
    const std::vector<double> values = hard_values();
    std::map<int64_t, int64_t> expected;
    for (const double value : values)
      ++expected[std::upper_bound(limits.begin(), limits.end() - 1, value) - limits.begin()];
    const Shape shape = {std::ssize(values)};
    EXPECT_EQ(counts_of(histogram_of({values.data(), DType::kFloat64, shape})), expected);
  });
}

TEST(Histogram, SumsTheFiniteValuesOfAnyLength) {
  on_every_instruction_set([] {
    for (const int64_t count : {3, 513, 70003}) {
      std::vector<float> values(count + 1, NAN);
      std::iota(values.begin() + 1, values.end(), -1.0F);
      const Shape shape = {2, count + 1};
      const Shape strides = {0, 4};
      const Histogram found = histogram_of({values.data(), DType::kFloat32, shape, strides});
      const auto n = static_cast<double>(count - 2);
      EXPECT_EQ(std::tuple(found.min, found.max, found.left_out), std::tuple(-1.0, n, 2));
      EXPECT_EQ(found.sum, n * (n + 1) - 2);
      EXPECT_EQ(found.squares, n * (n + 1) * (2 * n + 1) / 3 + 2);
    }
  });
}

TEST(Histogram, ASampleSeesEveryColumn) {
  std::vector<int32_t> values(1 << 20);
  for (size_t i = 0; i < values.size(); ++i) values[i] = i % 1024 < 768 ? 1 : -1;
  const Shape shape = {1024, 1024};
  const Histogram sample = sampled_histogram_of({values.data(), DType::kInt32, shape}, 8192);
  EXPECT_EQ(sample.squares, 8192);
  EXPECT_NEAR(sample.sum / 8192, 0.5, 0.1);
  EXPECT_EQ(merge(sample, sample).counts, (std::vector{2 * sample.counts[0], 2 * sample.counts[1]}));
}

TEST(CountBeyond, MatchesAPlainLoop) {
  std::vector<double> values = hard_values();
  values.insert(values.end(), {Limits::infinity(), -Limits::infinity(), Limits::quiet_NaN()});
  const Shape shape = {std::ssize(values)};
  on_every_instruction_set([&] {
    for (const auto& [lower, upper] : {std::pair(-1.5, 1e-12), {0.0, 0.0}, {7.0, -7.0}}) {
      Beyond expected;
      for (const double value : values) {
        if (std::isfinite(value) && (value <= lower || value >= upper))
          ++(value <= lower ? expected.below : expected.above);
      }
      const Beyond found = count_beyond({values.data(), DType::kFloat64, shape}, lower, upper);
      EXPECT_EQ(std::pair(found.below, found.above), std::pair(expected.below, expected.above));
    }
  });
}

}  // namespace
}  // namespace whynan
