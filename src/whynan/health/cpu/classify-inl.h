// Included once for each instruction set, hence the toggling guard.
#if defined(WHYNAN_HEALTH_CPU_CLASSIFY_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WHYNAN_HEALTH_CPU_CLASSIFY_INL_H_
#undef WHYNAN_HEALTH_CPU_CLASSIFY_INL_H_
#else
#define WHYNAN_HEALTH_CPU_CLASSIFY_INL_H_
#endif

#include <hwy/highway.h>

#include <cmath>
#include <limits>

#include "whynan/health/cpu/kernels.h"
#include "whynan/health/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace whynan::cpu::HWY_NAMESPACE {

// The least and the greatest of the lanes added.
template <typename T>
struct Bounds {
  Vector<T> low;
  Vector<T> high;

  HWY_INLINE Bounds() : low(highest()), high(lowest()) {}

  template <typename V>
  HWY_INLINE void add(V bits) {
    low = hn::Min(low, as<T>(bits));
    high = hn::Max(high, as<T>(bits));
  }
  template <typename M, typename V>
  HWY_INLINE void add_if(M wanted, V bits) {
    low = hn::Min(low, hn::IfThenElse(hn::RebindMask(Tag<T>(), wanted), as<T>(bits), highest()));
    high = hn::Max(high, hn::IfThenElse(hn::RebindMask(Tag<T>(), wanted), as<T>(bits), lowest()));
  }

  static HWY_INLINE Vector<T> highest() { return splat<T>(std::numeric_limits<T>::max()); }
  static HWY_INLINE Vector<T> lowest() { return splat<T>(std::numeric_limits<T>::lowest()); }
};

template <typename Real>
struct RealRange : Bounds<Real> {
  HWY_INLINE RealRange() : Bounds<Real>() {}

  HWY_INLINE void report(BlockSums& sums) const {
    sums.min = min_lane<Real>(this->low);
    sums.max = max_lane<Real>(this->high);
  }
};

// The range of a format that the processor cannot compare. Unsigned, the patterns run from +0 up through the
// positive values, then from -0 down through the negative ones.
template <DType kType>
class PatternRange {
  static constexpr FloatFormat kFormat = float_format(kType);
  using Bits = BitsOf<kType>;
  using Signed = hwy::MakeSigned<Bits>;

 public:
  HWY_INLINE PatternRange() : unsigned_(), signed_() {}

  HWY_INLINE void add(Vector<Bits> bits) {
    unsigned_.add(bits);
    signed_.add(bits);
  }
  HWY_INLINE void add_if(Mask<Bits> wanted, Vector<Bits> bits) {
    unsigned_.add_if(wanted, bits);
    signed_.add_if(wanted, bits);
  }

  HWY_INLINE void report(BlockSums& sums) const {
    const Bits first = min_lane<Bits>(unsigned_.low);
    const Bits last = max_lane<Bits>(unsigned_.high);
    const bool has_positive = (first & kFormat.sign_bit()) == 0;
    const bool has_negative = (last & kFormat.sign_bit()) != 0;
    const Bits top_positive = kFormat.has_sign() ? static_cast<Bits>(max_lane<Signed>(signed_.high)) : last;
    sums.min = decode(kFormat, has_negative ? last : first);
    sums.max = decode(kFormat, has_positive ? top_positive : first);
  }

 private:
  Bounds<Bits> unsigned_;
  Bounds<Signed> signed_;
};

// The counts and the range of a block.
template <DType kType, Method kMethod>
class Classifier {
  static constexpr bool kAnyValue = kMethod == Method::kAny;
  static constexpr FloatFormat kFormat = float_format(kType);
  static constexpr bool kIsNative = kFormat.size() >= 4;
  static constexpr bool kIsFnuz = kFormat.specials == Specials::kNegativeZeroNan;
  using Bits = BitsOf<kType>;
  using Signed = hwy::MakeSigned<Bits>;

 public:
  HWY_INLINE explicit Classifier(uint64_t smallest_normal)
      : smallest_normal_(splat<Signed>(smallest_normal)), least_magnitude_(smallest_normal_) {}

  static HWY_INLINE Mask<Bits> is_finite(Vector<Bits> bits) {
    if constexpr (kIsFnuz) {
      return hn::Ne(bits, splat<Bits>(kFormat.sign_bit()));
    } else if constexpr (!kFormat.has_sign()) {
      return hn::Ne(bits, splat<Bits>(kFormat.magnitude_mask()));
    } else {
      return hn::RebindMask(Tag<Bits>(),
                            hn::Lt(magnitude_of(bits), splat<Signed>(kFormat.largest_finite() + 1)));
    }
  }

  HWY_INLINE void add(Vector<Bits> bits) {
    if constexpr (kMethod == Method::kNormal) {
      negative_.add_top_bits(bits);
      least_magnitude_ = lesser_magnitude(least_magnitude_, magnitude_of(bits));
    } else if constexpr (kFormat.has_sign()) {
      negative_.add(is_negative(bits));
      zero_.add(hn::Eq(magnitude_of(bits), splat<Signed>(0)));
      below_normal_.add(hn::Lt(magnitude_of(bits), smallest_normal_));
    }
    // Any other format's NaN shows in the range or the moments.
    if constexpr (kAnyValue || kIsFnuz) finite_.add(is_finite(bits));
    if constexpr (kAnyValue) {
      range_.add_if(is_finite(bits), bits);
      add_non_finite(bits);
    } else {
      range_.add(bits);
    }
  }

  HWY_INLINE void report(int64_t count, BlockSums& sums) const {
    const int64_t non_finite = kAnyValue || kIsFnuz ? count - finite_.total() : 0;
    const int64_t zero_magnitudes = zero_.total();
    sums.neg_inf = neg_inf_.total();
    sums.pos_inf = pos_inf_.total();
    sums.nan = non_finite - sums.neg_inf - sums.pos_inf;
    sums.negative = negative_.total() - (kIsNative ? sums.neg_inf : negative_non_finite_.total());
    sums.zero = zero_magnitudes - (kIsFnuz ? non_finite : 0);
    sums.subnormal = below_normal_.total() - zero_magnitudes;
    range_.report(sums);
    sums.met_non_finite =
        !kAnyValue && (non_finite > 0 || !std::isfinite(sums.min) || !std::isfinite(sums.max));
    sums.met_below_normal = !hn::AllFalse(Tag<Signed>(), hn::Lt(least_magnitude_, smallest_normal_));
  }

 private:
  static HWY_INLINE Vector<Signed> magnitude_of(Vector<Bits> bits) {
    return as<Signed>(hn::And(bits, splat<Bits>(kFormat.magnitude_mask())));
  }

  // Right in the upper 32 bits, which hold the exponent. Before AVX-512 there is no 64-bit minimum.
  static HWY_INLINE Vector<Signed> lesser_magnitude(Vector<Signed> a, Vector<Signed> b) {
    using Lane = std::conditional_t<HWY_TARGET == HWY_SCALAR, Signed, int32_t>;
    return as<Signed>(hn::Min(as<Lane>(a), as<Lane>(b)));
  }

  static HWY_INLINE auto is_negative(Vector<Bits> bits) {
    if constexpr (kIsNative) {
      return hn::Lt(as<RealOf<kType>>(bits), splat<RealOf<kType>>(0));
    } else {
      return hn::Gt(bits, splat<Bits>(kFormat.sign_bit()));
    }
  }

  HWY_INLINE void add_non_finite(Vector<Bits> bits) {
    constexpr uint64_t kLargest = kFormat.largest_finite();
    if constexpr (kFormat.has_infinity()) {
      pos_inf_.add(hn::Eq(bits, splat<Bits>(kLargest + 1)));
      neg_inf_.add(hn::Eq(bits, splat<Bits>(kFormat.sign_bit() + kLargest + 1)));
    }
    if constexpr (!kIsNative && !kIsFnuz && kFormat.has_sign()) {
      negative_non_finite_.add(hn::Gt(bits, splat<Bits>(kFormat.sign_bit() + kLargest)));
    }
  }

  Vector<Signed> smallest_normal_;
  Vector<Signed> least_magnitude_;
  std::conditional_t<kIsNative, RealRange<RealOf<kType>>, PatternRange<kType>> range_;
  Counter<Bits> negative_;
  Counter<Bits> zero_;
  Counter<Bits> below_normal_;
  Counter<Bits> finite_;
  Counter<Bits> neg_inf_;
  Counter<Bits> pos_inf_;
  Counter<Bits> negative_non_finite_;
};

}  // namespace whynan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
