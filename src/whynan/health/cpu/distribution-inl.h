// Included once for each instruction set, hence the toggling guard.
#if defined(WHYNAN_HEALTH_CPU_DISTRIBUTION_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WHYNAN_HEALTH_CPU_DISTRIBUTION_INL_H_
#undef WHYNAN_HEALTH_CPU_DISTRIBUTION_INL_H_
#else
#define WHYNAN_HEALTH_CPU_DISTRIBUTION_INL_H_
#endif

#include <hwy/highway.h>

#include <algorithm>

#include "whynan/health/cpu/kernels.h"
#include "whynan/health/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace whynan::cpu::HWY_NAMESPACE {

template <class Reals>
HWY_INLINE auto buckets_of(Reals reals, hn::Vec<Reals> values, const BucketGrid& grid) {
  const hn::RebindToSigned<Reals> integers;
  const auto negative = hn::VecFromMask(integers, hn::RebindMask(integers, hn::Lt(values, hn::Zero(reals))));
  const auto clamped =
      hn::Min(hn::Max(hn::Abs(values), hn::Set(reals, std::bit_cast<double>(BucketGrid::kLeast + 1))),
              hn::Set(reals, std::bit_cast<double>(BucketGrid::kMax)));
  // A bucket holds its lower end, so a negative value that is on a limit has not passed it.
  const auto offset =
      hn::Add(hn::Sub(hn::BitCast(integers, clamped), hn::Set(integers, BucketGrid::kLeast)), negative);
  const auto high_bits = [&](auto bits) HWY_ATTR {
    return hn::BitCast(
        integers, hn::ShiftRight<BucketGrid::kLowBits>(hn::BitCast(hn::RebindToUnsigned<Reals>(), bits)));
  };
  const auto entry = hn::GatherIndex(integers, grid.cells.data(), high_bits(offset));
  const auto low = hn::And(offset, hn::Set(integers, (int64_t{1} << BucketGrid::kLowBits) - 1));
  return hn::Add(hn::Xor(high_bits(hn::Add(entry, low)), negative),
                 hn::Set(integers, BucketGrid::kFirstPositive));
}

inline BucketSums find_buckets(const double* values, int64_t count, const BucketGrid& grid,
                               int64_t* buckets) {
  const Tag<double> reals;
  auto min = splat<double>(values[0]);
  auto max = min;
  auto sum = hn::Zero(reals);
  auto squares = sum;
  int64_t i = 0;
  for (; i + kLanes<double> <= count; i += kLanes<double>) {
    const auto value = hn::LoadU(reals, values + i);
    hn::StoreU(buckets_of(reals, value, grid), Tag<int64_t>(), buckets + i);
    min = hn::Min(min, value);
    max = hn::Max(max, value);
    sum = hn::Add(sum, value);
    squares = hn::MulAdd(value, value, squares);
  }
  BucketSums sums{min_lane<double>(min), max_lane<double>(max), hn::GetLane(hn::SumOfLanes(reals, sum)),
                  hn::GetLane(hn::SumOfLanes(reals, squares))};
  for (; i < count; ++i) {
    const double value = values[i];
    buckets[i] = hn::GetLane(buckets_of(reals, splat<double>(value), grid));
    sums = {std::min(sums.min, value), std::max(sums.max, value), sums.sum + value,
            sums.squares + value * value};
  }
  return sums;
}

inline BoundCounts count_beyond(const double* values, int64_t count, double lower, double upper) {
  Counter<double> below;
  Counter<double> above;
  int64_t i = 0;
  for (; i + kLanes<double> <= count; i += kLanes<double>) {
    const auto value = hn::LoadU(Tag<double>(), values + i);
    const auto is_below = hn::Le(value, splat<double>(lower));
    below.add(is_below);
    above.add(hn::AndNot(is_below, hn::Ge(value, splat<double>(upper))));
  }
  BoundCounts counts{below.total(), above.total()};
  for (; i < count; ++i) {
    counts.below += values[i] <= lower ? 1 : 0;
    counts.above += values[i] > lower && values[i] >= upper ? 1 : 0;
  }
  return counts;
}

}  // namespace whynan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
