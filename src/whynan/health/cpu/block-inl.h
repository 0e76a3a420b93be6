// Included once for each instruction set, hence the toggling guard.
#if defined(WHYNAN_HEALTH_CPU_BLOCK_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WHYNAN_HEALTH_CPU_BLOCK_INL_H_
#undef WHYNAN_HEALTH_CPU_BLOCK_INL_H_
#else
#define WHYNAN_HEALTH_CPU_BLOCK_INL_H_
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <limits>

#include "whynan/health/cpu/kernels.h"
#include "whynan/health/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace whynan::cpu::HWY_NAMESPACE {

template <DType kType, bool kAnyValue>
BlockSums sum_block(const std::byte* block, int64_t count, const Frame& frame) {
  using Real = double;
  using Signed = int64_t;
  constexpr FloatFormat kFormat = float_format(kType);
  constexpr uint64_t kInfinity = kFormat.largest_finite() + 1;
  Counter<Real> negative, zero, neg_inf, pos_inf;
  Counter<Signed> small, finite;
  auto min = splat<Real>(std::numeric_limits<Real>::infinity());
  auto max = hn::Neg(min);
  const auto infinity = min;
  auto deviations = splat<Real>(0);
  auto squares = splat<Real>(0);
  for (int64_t i = 0; i < count; i += kLanes<Real>) {
    const auto value = load<Real>(block + i * 8);
    const auto magnitude = as<Signed>(hn::Abs(value));
    const auto is_finite = hn::Lt(magnitude, splat<Signed>(kInfinity));
    const auto keep = hn::RebindMask(Tag<Real>(), is_finite);
    finite.add(is_finite);
    small.add(hn::Lt(magnitude, splat<Signed>(frame.smallest_normal)));
    negative.add(hn::Lt(value, splat<Real>(0)));
    zero.add(hn::Eq(value, splat<Real>(0)));
    pos_inf.add(hn::Eq(value, infinity));
    neg_inf.add(hn::Eq(value, hn::Neg(infinity)));
    min = hn::Min(min, hn::IfThenElse(keep, value, min));
    max = hn::Max(max, hn::IfThenElse(keep, value, max));
    const auto deviation = hn::IfThenElseZero(
        keep, hn::MulSub(value, splat<Real>(frame.scale), splat<Real>(frame.center * frame.scale)));
    deviations = hn::Add(deviations, deviation);
    squares = hn::MulAdd(deviation, deviation, squares);
  }
  return {count - finite.total() - neg_inf.total() - pos_inf.total(),
          neg_inf.total(),
          pos_inf.total(),
          negative.total() - neg_inf.total(),
          zero.total(),
          small.total() - zero.total(),
          min_lane<Real>(min),
          max_lane<Real>(max),
          frame.center * frame.scale,
          hn::GetLane(hn::SumOfLanes(Tag<Real>(), deviations)),
          hn::GetLane(hn::SumOfLanes(Tag<Real>(), squares))};
}

template <DType kType, bool kAnyValue>
constexpr BlockKernel block_kernel() {
  if constexpr (kType == DType::kFloat64) return sum_block<kType, true>;
  return nullptr;
}

}  // namespace whynan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
