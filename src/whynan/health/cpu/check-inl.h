// Included once for each instruction set, hence the toggling guard.
#if defined(WHYNAN_HEALTH_CPU_CHECK_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WHYNAN_HEALTH_CPU_CHECK_INL_H_
#undef WHYNAN_HEALTH_CPU_CHECK_INL_H_
#else
#define WHYNAN_HEALTH_CPU_CHECK_INL_H_
#endif

#include <hwy/highway.h>

#include <algorithm>

#include "whynan/health/cpu/kernels.h"
#include "whynan/health/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace whynan::cpu::HWY_NAMESPACE {

// Feeds every value to `reducer`, some twice, and perhaps zeros as well. It takes four vectors at a time
// where it can, so that a slow maximum does not wait on itself.
template <typename T, typename Reducer>
HWY_INLINE void reduce(const std::byte* values, int64_t count, Reducer& reducer) {
  constexpr int64_t kStep = kLanes<T> * sizeof(T);
  if (count < kLanes<T>) {
#if HWY_MEM_OPS_MIGHT_FAULT
    for (int64_t i = 0; i < count; ++i) reducer.add(splat<T>(load_one<T>(values, i)));
#else
    reducer.add(hn::MaskedLoad(hn::FirstN(Tag<T>(), count), Tag<T>(), reinterpret_cast<const T*>(values)));
#endif
    return;
  }
  const std::byte* const end = values + count * sizeof(T);
  for (; end - values >= 4 * kStep; values += 4 * kStep) {
    prefetch_ahead<4 * kStep>(values);
    reducer.add(load<T>(values), load<T>(values + kStep), load<T>(values + 2 * kStep),
                load<T>(values + 3 * kStep));
  }
  for (; end - values > kStep; values += kStep) reducer.add(load<T>(values));
  reducer.add(load<T>(end - kStep));
}

// The largest of Key::of(value).
template <typename T, typename Key>
struct Peak {
  using Lane = typename Key::Lane;
  Vector<Lane> peak;

  HWY_INLINE Peak() : peak(splat<Lane>(0)) {}
  HWY_INLINE void add(Vector<T> a) { peak = hn::Max(peak, Key::of(a)); }
  HWY_INLINE void add(Vector<T> a, Vector<T> b, Vector<T> c, Vector<T> d) {
    peak = hn::Max(peak, hn::Max(hn::Max(Key::of(a), Key::of(b)), hn::Max(Key::of(c), Key::of(d))));
  }
};

// Sorts finite values by magnitude, and the others above them.
template <DType kType>
struct Magnitude {
  static constexpr FloatFormat kFormat = float_format(kType);
  using Bits = BitsOf<kType>;
  // Before AVX-512, 64-bit lanes compare only as signed.
  using Lane = std::conditional_t<sizeof(Bits) == 8, int64_t, Bits>;

  static HWY_INLINE Vector<Lane> of(Vector<Bits> bits) {
    if constexpr (kFormat.specials == Specials::kNegativeZeroNan) {
      // This NaN keeps its sign bit, or it would read as zero.
      const auto nan = hn::Eq(bits, splat<Bits>(kFormat.sign_bit()));
      return hn::IfThenElse(nan, bits, hn::And(bits, splat<Bits>(kFormat.magnitude_mask())));
    } else {
      return as<Lane>(hn::And(bits, splat<Bits>(kFormat.magnitude_mask())));
    }
  }
};

// For values that are not all finite.
template <DType kType>
struct Census {
  static constexpr FloatFormat kFormat = float_format(kType);
  static constexpr uint64_t kInfinity = kFormat.largest_finite() + 1;
  using Bits = BitsOf<kType>;
  using Lane = typename Magnitude<kType>::Lane;

  Vector<Lane> peak;
  Vector<Lane> finite_peak;
  Mask<Bits> pos_inf;
  Mask<Bits> neg_inf;

  HWY_INLINE Census()
      : peak(splat<Lane>(0)), finite_peak(peak), pos_inf(hn::FirstN(Tag<Bits>(), 0)), neg_inf(pos_inf) {}
  HWY_INLINE void add(Vector<Bits> bits) {
    const auto magnitude = Magnitude<kType>::of(bits);
    peak = hn::Max(peak, magnitude);
    finite_peak =
        hn::Max(finite_peak, hn::IfThenElseZero(hn::Lt(magnitude, splat<Lane>(kInfinity)), magnitude));
    if constexpr (kFormat.has_infinity()) {
      pos_inf = hn::Or(pos_inf, hn::Eq(bits, splat<Bits>(kInfinity)));
      neg_inf = hn::Or(neg_inf, hn::Eq(bits, splat<Bits>(kInfinity | kFormat.sign_bit())));
    }
  }
  HWY_INLINE void add(Vector<Bits> a, Vector<Bits> b, Vector<Bits> c, Vector<Bits> d) {
    add(a);
    add(b);
    add(c);
    add(d);
  }
  [[nodiscard]] HWY_INLINE Extremes result() const {
    const uint64_t first_nan = kFormat.has_infinity() ? kInfinity + 1 : kInfinity;
    uint32_t found = 0;
    if (static_cast<uint64_t>(max_lane<Lane>(peak)) >= first_nan) found |= Extremes::kNan;
    if (!hn::AllFalse(Tag<Bits>(), pos_inf)) found |= Extremes::kPosInf;
    if (!hn::AllFalse(Tag<Bits>(), neg_inf)) found |= Extremes::kNegInf;
    return {decode(kFormat, max_lane<Lane>(finite_peak)), found};
  }
};

template <DType kType>
HWY_NOINLINE Extremes take_census(const std::byte* values, int64_t count) {
  Census<kType> census;
  reduce<BitsOf<kType>>(values, count, census);
  return census.result();
}

// Assumes that all is finite, a chunk at a time, so that little is read again when that proves wrong.
template <DType kType>
Extremes check_floats(const std::byte* values, int64_t count) {
  using Bits = BitsOf<kType>;
  using Lane = typename Magnitude<kType>::Lane;
  constexpr FloatFormat kFormat = float_format(kType);
  constexpr int64_t kChunk = 32768 / sizeof(Bits);
  uint64_t largest = 0;
  for (; count > 0; count -= kChunk) {
    Peak<Bits, Magnitude<kType>> reducer;
    const int64_t taken = std::min(count, kChunk);
    reduce<Bits>(values, taken, reducer);
    const uint64_t peak = max_lane<Lane>(reducer.peak);
    if (HWY_UNLIKELY(peak > kFormat.largest_finite())) {
      return merge({decode(kFormat, largest), 0}, take_census<kType>(values, count));
    }
    largest = std::max(largest, peak);
    values += taken * sizeof(Bits);
  }
  return {decode(kFormat, largest), 0};
}

template <typename T>
struct IntegerMagnitude {
  using Lane = hwy::MakeUnsigned<T>;

  static HWY_INLINE Vector<Lane> of(Vector<T> values) {
    // The most negative value is its own absolute value, which is right once read as unsigned.
    if constexpr (std::is_signed_v<T>) {
      return as<Lane>(hn::Max(values, as<T>(hn::Sub(splat<Lane>(0), as<Lane>(values)))));
    } else {
      return values;
    }
  }
};

template <typename T, bool kIsBool>
Extremes check_integers(const std::byte* values, int64_t count) {
  Peak<T, IntegerMagnitude<T>> reducer;
  reduce<T>(values, count, reducer);
  const auto largest = max_lane<hwy::MakeUnsigned<T>>(reducer.peak);
  return {static_cast<double>(kIsBool ? largest != 0 : largest), 0};
}

}  // namespace whynan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
