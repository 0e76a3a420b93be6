// Included once for each instruction set, hence the toggling guard.
#if defined(WHYNAN_HEALTH_CPU_BLOCK_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WHYNAN_HEALTH_CPU_BLOCK_INL_H_
#undef WHYNAN_HEALTH_CPU_BLOCK_INL_H_
#else
#define WHYNAN_HEALTH_CPU_BLOCK_INL_H_
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "whynan/health/cpu/classify-inl.h"
#include "whynan/health/cpu/kernels.h"
#include "whynan/health/cpu/lanes-inl.h"
#include "whynan/health/cpu/unpack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace whynan::cpu::HWY_NAMESPACE {

// A sum that takes a few terms at a time as Real, in independent chains, and keeps the total as double.
template <typename Real, int kChains>
class StagedSum {
 public:
  // Eight terms a chain and three additions to join them err by 10 * 2^-24 at worst, which is within 1e-6.
  static constexpr int kTermsPerFlush = 8 * kChains;

  HWY_INLINE StagedSum() : total_(splat<double>(0)) { clear_chains(); }

  HWY_INLINE void add(int chain, Vector<Real> term) { chains_[chain] = hn::Add(chains_[chain], term); }
  HWY_INLINE void add_square(int chain, Vector<Real> root) {
    chains_[chain] = hn::MulAdd(root, root, chains_[chain]);
  }

  HWY_INLINE void flush() {
    auto joined = hn::Add(chains_[0], chains_[1]);
    if constexpr (kChains == 4) joined = hn::Add(joined, hn::Add(chains_[2], chains_[3]));
    total_ = hn::Add(total_, fold(joined));
    clear_chains();
  }

  [[nodiscard]] HWY_INLINE double total() const { return hn::GetLane(hn::SumOfLanes(Tag<double>(), total_)); }

 private:
  HWY_INLINE void clear_chains() {
#pragma GCC unroll 4
    for (int chain = 0; chain < kChains; ++chain) chains_[chain] = splat<Real>(0);
  }

  static HWY_INLINE Vector<double> fold(Vector<double> lanes) { return lanes; }
  static HWY_INLINE Vector<double> fold(Vector<float> lanes) {
#if HWY_TARGET == HWY_SCALAR
    return hn::PromoteTo(Tag<double>(), lanes);
#else
    const hn::Half<Tag<float> > half;
    return hn::PromoteTo(Tag<double>(), hn::Add(hn::LowerHalf(half, lanes), hn::UpperHalf(half, lanes)));
#endif
  }

  std::array<Vector<Real>, kChains> chains_;
  Vector<double> total_;
};

template <DType kType, Method kMethod>
BlockSums sum_block(const Block& block, const Frame& frame) {
  using Bits = BitsOf<kType>;
  using Real = RealOf<kType>;
  using Unpack = Unpacker<kType, kMethod == Method::kAny>;
  // Only AVX-512 has the registers for four.
  constexpr int kChains = HWY_TARGET == HWY_AVX3 ? 4 : 2;
  using Sum = StagedSum<Real, kChains>;
  constexpr int64_t kFlushBytes = Sum::kTermsPerFlush / Unpack::kParts / Block::kStreams * kVectorBytes<Bits>;
  static_assert(Block::kGrainBytes % kVectorBytes<Bits> == 0);

  const auto scaled_center = static_cast<Real>(frame.center * frame.scale);
  const auto center = splat<Real>(scaled_center);
  const auto scale = splat<Real>(frame.scale * Unpack::kUnit);
  Classifier<kType, kMethod> classifier(frame.smallest_normal);
  Sum deviations;
  Sum squares;

  const auto [first, gap, bytes_each] = block;
  for (int64_t at = 0; at < bytes_each;) {
    for (const int64_t stop = std::min(at + kFlushBytes, bytes_each); at < stop; at += kVectorBytes<Bits>) {
#pragma GCC unroll 4
      for (int stream = 0; stream < Block::kStreams; ++stream) {
        const std::byte* const values = first + stream * gap + at;
        prefetch_near(values);
        classifier.add(load<Bits>(values));
        const auto parts = Unpack::unpack(values);
#pragma GCC unroll 4
        for (int part = 0; part < Unpack::kParts; ++part) {
          auto deviation = parts[part];
          if constexpr (kMethod == Method::kNormal) deviation = hn::Sub(deviation, center);
          if constexpr (kMethod >= Method::kFinite) deviation = hn::MulSub(deviation, scale, center);
          if constexpr (kMethod == Method::kAny) {
            const auto finite = hn::Lt(hn::Abs(parts[part]), splat<Real>(Unpack::kFiniteLimit));
            deviation = hn::IfThenElseZero(finite, deviation);
          }
          const int chain = (stream * Unpack::kParts + part) % kChains;
          deviations.add(chain, deviation);
          squares.add_square(chain, deviation);
        }
      }
    }
    deviations.flush();
    squares.flush();
  }

  BlockSums sums;
  classifier.report(block.bytes() / int64_t{sizeof(Bits)}, sums);
  const double unit = kMethod == Method::kUncentered ? Unpack::kUnit : 1;
  sums.scaled_center = scaled_center;
  sums.deviations = deviations.total() * unit;
  sums.squares = squares.total() * unit * unit;
  // A NaN can slip through a minimum, but not through a sum. Overflow sets this too, and costs one more pass.
  if constexpr (kMethod != Method::kAny) sums.met_non_finite |= !std::isfinite(sums.squares);
  return sums;
}

template <DType kType>
constexpr std::array<BlockKernel, kMethodCount> block_kernels() {
  if constexpr (float_format(kType).size() >= 4) {
    return {sum_block<kType, Method::kNormal>, nullptr, sum_block<kType, Method::kFinite>,
            sum_block<kType, Method::kAny>};
  } else if constexpr (HWY_TARGET == HWY_SCALAR) {
    return {};
  } else if constexpr (Unpacker<kType, false>::kUnit > 0x1p20) {  // its unscaled squares would vanish
    return {nullptr, nullptr, sum_block<kType, Method::kFinite>, sum_block<kType, Method::kAny>};
  } else {
    return {nullptr, sum_block<kType, Method::kUncentered>, sum_block<kType, Method::kFinite>,
            sum_block<kType, Method::kAny>};
  }
}

}  // namespace whynan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
