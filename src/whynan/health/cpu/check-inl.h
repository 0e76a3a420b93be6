// Included once for each instruction set, hence the toggling guard.
#if defined(WHYNAN_HEALTH_CPU_CHECK_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WHYNAN_HEALTH_CPU_CHECK_INL_H_
#undef WHYNAN_HEALTH_CPU_CHECK_INL_H_
#else
#define WHYNAN_HEALTH_CPU_CHECK_INL_H_
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <bit>
#include <limits>

#include "whynan/health/cpu/kernels.h"
#include "whynan/health/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace whynan::cpu::HWY_NAMESPACE {

// The two sources feed their values to reducers: some values twice, and perhaps zeros as well. They feed four
// vectors at a time where they can, so that a slow maximum does not wait on itself.

template <typename T>
struct Adjacent {
  const std::byte* values;
  int64_t count;

  template <typename... Reducers>
  HWY_INLINE void feed(Reducers&... reducers) const {
    constexpr int64_t kStep = kVectorBytes<T>;
    if (count < kLanes<T>) {
#if HWY_MEM_OPS_MIGHT_FAULT
      for (int64_t i = 0; i < count; ++i) (reducers.add(splat<T>(load_one<T>(values, i))), ...);
#else
      const auto few =
          hn::MaskedLoad(hn::FirstN(Tag<T>(), count), Tag<T>(), reinterpret_cast<const T*>(values));
      (reducers.add(few), ...);
#endif
      return;
    }
    const std::byte* at = values;
    const std::byte* const end = values + count * sizeof(T);
    for (; end - at >= 4 * kStep; at += 4 * kStep) {
      (reducers.add(load<T>(at), load<T>(at + kStep), load<T>(at + 2 * kStep), load<T>(at + 3 * kStep)), ...);
    }
    for (; end - at > kStep; at += kStep) (reducers.add(load<T>(at)), ...);
    (reducers.add(load<T>(end - kStep)), ...);
  }
};

template <typename T>
struct Interleaved : Block {
  template <typename... Reducers>
  HWY_INLINE void feed(Reducers&... reducers) const {
    for (const std::byte* line = first; line < first + bytes_each; line += Block::kGrainBytes) {
      for (int stream = 0; stream < kStreams; ++stream) prefetch_far(line + stream * gap);
      for (const std::byte* at = line; at < line + Block::kGrainBytes; at += kVectorBytes<T>) {
        (reducers.add(load<T>(at), load<T>(at + gap), load<T>(at + 2 * gap), load<T>(at + 3 * gap)), ...);
      }
    }
  }
};

// The largest key_of(vector), read as Lane.
template <typename Lane, auto key_of>
class Peak {
 public:
  HWY_INLINE Peak() : peak_(splat<Lane>(std::numeric_limits<Lane>::min())) {}

  template <typename V>
  HWY_INLINE void add(V a) {
    peak_ = hn::Max(peak_, key(a));
  }
  template <typename V>
  HWY_INLINE void add(V a, V b, V c, V d) {
    peak_ = hn::Max(peak_, hn::Max(hn::Max(key(a), key(b)), hn::Max(key(c), key(d))));
  }
  [[nodiscard]] HWY_INLINE Lane value() const { return max_lane<Lane>(peak_); }

 private:
  template <typename V>
  static HWY_INLINE Vector<Lane> key(V vector) {
    return as<Lane>(key_of(vector));
  }

  Vector<Lane> peak_;
};

// Works on bit patterns throughout, so the floating-point environment neither matters nor changes.
template <DType kType>
class FloatCheck {
  static constexpr FloatFormat kFormat = float_format(kType);
  using Bits = BitsOf<kType>;
  using Signed = hwy::MakeSigned<Bits>;
  using V = Vector<Bits>;
  static constexpr Bits kTopBit = Bits{1} << (8 * sizeof(Bits) - 1);
  static constexpr Bits kLargest = kFormat.largest_finite();
  static constexpr Bits kPosInf = kLargest + 1;
  static constexpr Bits kNegInf = kPosInf | kTopBit;

 public:
  static Extremes run(const std::byte* values, int64_t count) {
    if (count > kPieceBytes / kSize) return run_in_pieces(values, count);
    return check(Adjacent<Bits>{values, count}, false);
  }

 private:
  static constexpr int64_t kSize = sizeof(Bits);
  // What has to be read again, having proved not to be finite, is this small and still in the cache.
  static constexpr int64_t kPieceBytes = 65536;
  // Anything smaller may be in the cache, which is faster to read in order.
  static constexpr int64_t kInterleaveFromBytes = int64_t{16} << 20;

  static HWY_NOINLINE Extremes run_in_pieces(const std::byte* values, int64_t count) {
    const int64_t bytes = count * kSize;
    const int64_t gap = bytes >= kInterleaveFromBytes ? Block::quarter(bytes) : 0;
    Extremes total{};
    for (int64_t at = 0; at < gap; at += kPieceBytes) {
      const Interleaved<Bits> piece{{values + at, gap, std::min(kPieceBytes, gap - at)}};
      total = merge(total, check(piece, total.found != 0));
    }
    for (int64_t at = Block::kStreams * gap; at < bytes; at += kPieceBytes) {
      const Adjacent<Bits> piece{values + at, std::min(kPieceBytes, bytes - at) / kSize};
      total = merge(total, check(piece, total.found != 0));
    }
    return total;
  }

  template <typename Source>
  static HWY_INLINE Extremes check(Source source, bool expect_non_finite) {
    if (!expect_non_finite) {
      // Before AVX-512, 64-bit lanes compare only as signed.
      Peak<std::conditional_t<sizeof(Bits) == 8, Signed, Bits>, non_finite_on_top> peak;
      source.feed(peak);
      const auto top = static_cast<Bits>(peak.value());
      if (HWY_LIKELY(top <= kLargest)) return {decode(kFormat, top), 0};
    }
    return check_non_finite(source);
  }

  template <typename Source>
  static HWY_NOINLINE Extremes check_non_finite(Source source) {
    Peak<Signed, finite_on_top> finite;
    uint32_t found = 0;
    if constexpr (kFormat.has_infinity()) {
      // As signed integers, +inf is below only NaN; as unsigned ones, so is -inf.
      Peak<Signed, unchanged> positive;
      Peak<Bits, unchanged> negative;
      source.feed(finite, positive, negative);
      const Signed top_positive = positive.value();
      const Bits top_negative = negative.value();
      if (top_positive == static_cast<Signed>(kPosInf)) found |= Extremes::kPosInf;
      if (top_negative == kNegInf) found |= Extremes::kNegInf;
      if (top_positive > static_cast<Signed>(kPosInf) || top_negative > kNegInf) {
        found = Extremes::kNan | find_infinities(source);
      }
    } else {
      Peak<Bits, non_finite_on_top> peak;
      source.feed(finite, peak);
      if (peak.value() > kLargest) found = Extremes::kNan;
    }
    const auto largest = static_cast<Bits>(static_cast<Bits>(finite.value()) - kFiniteOffset);
    return {largest <= kLargest ? decode(kFormat, largest) : 0, found};
  }

  template <typename Source>
  static HWY_INLINE uint32_t find_infinities(Source source) {
    Peak<Signed, on_top<kPosInf>> positive;
    Peak<Signed, on_top<kNegInf>> negative;
    source.feed(positive, negative);
    constexpr Signed kTop = std::numeric_limits<Signed>::max();
    return (positive.value() == kTop ? Extremes::kPosInf : 0U) |
           (negative.value() == kTop ? Extremes::kNegInf : 0U);
  }

  // The keys. Each sorts the patterns so that the one sought is the largest.

  static HWY_INLINE V unchanged(V bits) { return bits; }

  static HWY_INLINE V magnitude(V bits) { return hn::And(bits, splat<Bits>(kFormat.magnitude_mask())); }

  static HWY_INLINE V non_finite_on_top(V bits) {
    if constexpr (kFormat.specials == Specials::kNegativeZeroNan) {
      return hn::IfThenElse(hn::Eq(bits, splat<Bits>(kTopBit)), bits, magnitude(bits));
    } else {
      return magnitude(bits);
    }
  }

  // Takes the largest finite magnitude to the largest signed integer, so that those beyond it wrap round.
  static constexpr Bits kFiniteOffset = static_cast<Bits>(kTopBit - 1 - kLargest);
  static HWY_INLINE V finite_on_top(V bits) { return hn::Add(magnitude(bits), splat<Bits>(kFiniteOffset)); }

  template <Bits kPattern>
  static HWY_INLINE V on_top(V bits) {
    return hn::Xor(bits, splat<Bits>(kPattern ^ (kTopBit - 1)));
  }
};

// The most negative value is its own absolute value, which is right once read as unsigned.
template <typename T>
HWY_INLINE Vector<T> absolute(Vector<T> values) {
  using Unsigned = hwy::MakeUnsigned<T>;
  if constexpr (std::is_signed_v<T>) {
    return hn::Max(values, as<T>(hn::Sub(splat<Unsigned>(0), as<Unsigned>(values))));
  } else {
    return values;
  }
}

// Rounds to even by itself: a conversion would follow the host's rounding mode and set its inexact flag.
HWY_INLINE double nearest_double(uint64_t value) {
  const int excess = 11 - std::countl_zero(value);
  if (excess <= 0) return static_cast<double>(static_cast<int64_t>(value));
  const uint64_t unit = uint64_t{1} << excess;
  const uint64_t kept = value >> excess;
  const uint64_t rounded = kept + (value % unit + kept % 2 > unit / 2 ? 1 : 0);
  return static_cast<double>(static_cast<int64_t>(rounded)) * static_cast<double>(static_cast<int64_t>(unit));
}

template <typename T, bool kIsBool>
Extremes check_integers(const std::byte* values, int64_t count) {
  Peak<hwy::MakeUnsigned<T>, absolute<T>> peak;
  Adjacent<T>{values, count}.feed(peak);
  const auto largest = peak.value();
  return {nearest_double(kIsBool ? largest != 0 : largest), 0};
}

}  // namespace whynan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
