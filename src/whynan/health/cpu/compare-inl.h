// Included once for each instruction set, hence the toggling guard.
#if defined(WHYNAN_HEALTH_CPU_COMPARE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WHYNAN_HEALTH_CPU_COMPARE_INL_H_
#undef WHYNAN_HEALTH_CPU_COMPARE_INL_H_
#else
#define WHYNAN_HEALTH_CPU_COMPARE_INL_H_
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <limits>

#include "whynan/health/cpu/kernels.h"
#include "whynan/health/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace whynan::cpu::HWY_NAMESPACE {

inline PairSums compare(const double* values, const double* references, int64_t count) {
  const Tag<double> reals;
  const auto infinity = splat<double>(std::numeric_limits<double>::infinity());
  Counter<double> finite;
  Counter<double> equal;
  auto squared_error = hn::Zero(reals);
  auto squares = squared_error;
  auto reference_sum = squared_error;
  auto reference_squares = squared_error;
  auto largest = squared_error;
  const auto add = [&](const double* some_values, const double* some_references) HWY_ATTR {
    auto value = hn::LoadU(reals, some_values);
    auto reference = hn::LoadU(reals, some_references);
    const auto is_finite = hn::And(hn::Lt(hn::Abs(value), infinity), hn::Lt(hn::Abs(reference), infinity));
    finite.add(is_finite);
    equal.add(hn::And(is_finite, hn::Eq(value, reference)));
    value = hn::IfThenElseZero(is_finite, value);
    reference = hn::IfThenElseZero(is_finite, reference);
    const auto error = hn::Sub(value, reference);
    squared_error = hn::MulAdd(error, error, squared_error);
    squares = hn::MulAdd(value, value, squares);
    reference_sum = hn::Add(reference_sum, reference);
    reference_squares = hn::MulAdd(reference, reference, reference_squares);
    largest = hn::Max(largest, hn::Abs(reference));
  };
  int64_t i = 0;
  for (; i + kLanes<double> <= count; i += kLanes<double>) add(values + i, references + i);
  // The rest is padded with pairs that do not count.
  std::array<double, kLanes<double>> last_values{};
  std::array<double, kLanes<double>> last_references{};
  last_values.fill(std::numeric_limits<double>::infinity());
  std::copy(values + i, values + count, last_values.begin());
  std::copy(references + i, references + count, last_references.begin());
  add(last_values.data(), last_references.data());

  const auto total = [&](auto sums) HWY_ATTR { return hn::GetLane(hn::SumOfLanes(reals, sums)); };
  return {finite.total(),       finite.total() - equal.total(), total(squared_error),     total(squares),
          total(reference_sum), total(reference_squares),       max_lane<double>(largest)};
}

}  // namespace whynan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
