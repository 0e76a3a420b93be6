#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "whynan/tensor/float_format.h"

#ifdef __CUDACC__
#define WHYNAN_SHARED __host__ __device__ __forceinline__
#define WHYNAN_UNROLL _Pragma("unroll")
#define WHYNAN_NO_UNROLL _Pragma("unroll 1")
#else
#define WHYNAN_SHARED inline
#define WHYNAN_UNROLL
#define WHYNAN_NO_UNROLL
#endif

// Classifying and merging values, the same on a GPU and on the host.
namespace whynan::device {

template <class T>
WHYNAN_SHARED T larger(T a, T b) {
  return a < b ? b : a;
}
template <class T>
WHYNAN_SHARED T smaller(T a, T b) {
  return b < a ? b : a;
}

WHYNAN_SHARED double double_with_bits(uint64_t bits) {
  double value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

enum Class : uint8_t { kNanClass, kPosInfClass, kNegInfClass, kFiniteClass };

// A real type, as the kernels take it.
struct Type {
  DType dtype = DType::kUnknown;
  DTypeKind kind = DTypeKind::kUnknown;
  uint8_t size = 0;
};

// Reads the bit patterns of a float format. A key is an integer that sorts as the value does.
template <class Word>
class FloatReader {
 public:
  using Key = std::make_signed_t<Word>;

  WHYNAN_SHARED explicit FloatReader(Type type) {
    const FloatFormat format = float_format(type.dtype);
    mask_ = static_cast<Word>(format.magnitude_mask());
    sign_ = static_cast<Word>(format.sign_bit());
    largest_ = static_cast<Word>(format.largest_finite());
    normal_ = static_cast<Word>(format.smallest_normal());
    infinity_ = format.has_infinity() ? largest_ + 1 : 0;
    odd_nan_ = format.specials == Specials::kNegativeZeroNan ? sign_ : ~Word{0};
    lift_ = format.has_sign() ? 0 : 1;
    shift_ = 52 - format.mantissa_bits;
    rebias_ = double_with_bits((uint64_t{2046} - format.bias - lift_) << 52U);
  }

  [[nodiscard]] WHYNAN_SHARED Word magnitude(Word bits) const { return bits & mask_; }
  [[nodiscard]] WHYNAN_SHARED Word largest() const { return largest_; }
  [[nodiscard]] WHYNAN_SHARED bool has_odd_nan() const { return odd_nan_ == sign_; }
  // The NaN that some 8-bit formats have in the place of -0.
  [[nodiscard]] WHYNAN_SHARED bool is_odd_nan(Word bits) const { return bits == odd_nan_; }
  [[nodiscard]] WHYNAN_SHARED Class class_of(Word bits) const {
    if (is_odd_nan(bits)) return kNanClass;
    if (magnitude(bits) <= largest_) return kFiniteClass;
    if (magnitude(bits) != infinity_) return kNanClass;
    return (bits & sign_) != 0 ? kNegInfClass : kPosInfClass;
  }

  // The rest take finite values.
  [[nodiscard]] WHYNAN_SHARED Key key_of_magnitude(Word size) const { return static_cast<Key>(size + lift_); }
  [[nodiscard]] WHYNAN_SHARED Key key(Word bits) const {
    const Key size = key_of_magnitude(magnitude(bits));
    return (bits & sign_) != 0 ? -size : size;
  }
  [[nodiscard]] WHYNAN_SHARED Key zero() const { return 0; }
  [[nodiscard]] WHYNAN_SHARED bool is_subnormal(Word bits) const {
    return magnitude(bits) != 0 && magnitude(bits) < normal_;
  }
  // Read as a double, the bits are the value but for a power of two; subnormals too.
  [[nodiscard]] WHYNAN_SHARED double value(Word bits) const {
    const uint64_t sign = (bits & sign_) != 0 ? uint64_t{1} << 63U : 0;
    return double_with_bits(sign | uint64_t{magnitude(bits) + lift_} << shift_) * rebias_;
  }
  [[nodiscard]] WHYNAN_SHARED double rebias() const { return rebias_; }

 private:
  Word mask_, sign_, largest_, normal_, infinity_, odd_nan_;
  Word lift_;  // 1 for a format with no zero, whose least pattern is a normal number
  int shift_;
  double rebias_;
};

// The same for integers and bool.
class IntegerReader {
 public:
  using Key = int64_t;

  WHYNAN_SHARED explicit IntegerReader(Type type) : type_(type) {}

  [[nodiscard]] WHYNAN_SHARED Class class_of(uint64_t /*bits*/) const { return kFiniteClass; }
  [[nodiscard]] WHYNAN_SHARED Key key(uint64_t bits) const {
    if (type_.kind == DTypeKind::kBool) return bits != 0 ? 1 : 0;
    if (type_.kind == DTypeKind::kUnsigned) return static_cast<Key>(bits ^ uint64_t{1} << 63U);
    const int unused = 64 - 8 * type_.size;
    return static_cast<Key>(bits << unused) >> unused;
  }
  [[nodiscard]] WHYNAN_SHARED Key zero() const { return key(0); }
  [[nodiscard]] WHYNAN_SHARED bool is_subnormal(uint64_t /*bits*/) const { return false; }
  [[nodiscard]] WHYNAN_SHARED double value(uint64_t bits) const {
    return type_.kind == DTypeKind::kUnsigned ? static_cast<double>(bits) : static_cast<double>(key(bits));
  }

 private:
  Type type_;
};

// The check's result.
struct Extremes {
  int64_t largest = 0;  // the key of the largest finite magnitude
  uint32_t found = 0;   // a bit for each Class but the finite one
};

WHYNAN_SHARED Extremes merge(const Extremes& a, const Extremes& b) {
  return {larger(a.largest, b.largest), a.found | b.found};
}

// Float64 values are scaled, so that their squares neither overflow nor vanish: by 2^(-600 · band).
inline constexpr int kBandExponent = 600;

// The mean is shift + offset. The shift is one of the values, so that a large mean costs no digits.
struct Moments {
  double shift = 0;
  double offset = 0;
  double m2 = 0;
  int32_t band = 0;
};

WHYNAN_SHARED Moments in_band(Moments moments, int32_t band) {
  for (; moments.band < band; ++moments.band) {
    moments.shift *= 0x1p-600;
    moments.offset *= 0x1p-600;
    moments.m2 = moments.m2 * 0x1p-600 * 0x1p-600;
  }
  return moments;
}

inline constexpr int64_t kNowhere = std::numeric_limits<int64_t>::max();

// The summary's result.
struct Tally {
  int64_t bad[3] = {};  // by Class
  int64_t finite = 0;
  int64_t negative = 0;
  int64_t zero = 0;
  int64_t subnormal = 0;
  int64_t min = kNowhere;  // keys
  int64_t max = -kNowhere - 1;
  Moments moments;
  int64_t first[3] = {kNowhere, kNowhere, kNowhere};  // positions, by Class; only an examination finds them
};

WHYNAN_SHARED Tally merge(const Tally& a, const Tally& b) {
  Tally both;
  WHYNAN_UNROLL
  for (int kind = 0; kind < 3; ++kind) {
    both.bad[kind] = a.bad[kind] + b.bad[kind];
    both.first[kind] = smaller(a.first[kind], b.first[kind]);
  }
  both.finite = a.finite + b.finite;
  both.negative = a.negative + b.negative;
  both.zero = a.zero + b.zero;
  both.subnormal = a.subnormal + b.subnormal;
  both.min = smaller(a.min, b.min);
  both.max = larger(a.max, b.max);
  if (a.finite == 0 || b.finite == 0) {
    both.moments = a.finite == 0 ? b.moments : a.moments;
    return both;
  }
  const int32_t band = larger(a.moments.band, b.moments.band);
  const Moments x = in_band(a.moments, band);
  const Moments y = in_band(b.moments, band);
  const double gap = (y.shift - x.shift) + (y.offset - x.offset);
  const double share = static_cast<double>(b.finite) / static_cast<double>(both.finite);
  const double between = gap * gap * share * static_cast<double>(a.finite);
  both.moments = {x.shift, x.offset + gap * share, x.m2 + y.m2 + between, band};
  return both;
}

// One thread's Tally while it runs, in as few registers as will do.
template <class Reader, bool kScaled>
class Counter {
 public:
  using Key = typename Reader::Key;

  WHYNAN_SHARED explicit Counter(const Reader& reader) : reader_(reader) {}

  template <class Word>
  WHYNAN_SHARED Class add(Word bits) {
    const Class kind = reader_.class_of(bits);
    if (kind == kFiniteClass) add_finite(bits);
    nan_ += kind == kNanClass ? 1 : 0;
    pos_inf_ += kind == kPosInfClass ? 1 : 0;
    neg_inf_ += kind == kNegInfClass ? 1 : 0;
    return kind;
  }

  // These three take finite values, and let a caller do a part of the work for many at once.
  WHYNAN_SHARED void add_counts(uint32_t finite, uint32_t negative, uint32_t zero, uint32_t subnormal,
                                double first_value) {
    if (finite_ == 0) sums_.shift = first_value;
    finite_ += finite;
    negative_ += negative;
    zero_ += zero;
    subnormal_ += subnormal;
  }
  WHYNAN_SHARED void add_to_range(Key key) {
    min_ = smaller(min_, key);
    max_ = larger(max_, key);
  }
  WHYNAN_SHARED void add_to_sums(double value) {
    value -= sums_.shift;
    sums_.offset += value;
    sums_.m2 += value * value;
  }

  [[nodiscard]] WHYNAN_SHARED Tally tally() const {
    Tally tally{{nan_, pos_inf_, neg_inf_}, finite_, negative_, zero_, subnormal_};
    if (finite_ == 0) return tally;
    tally.min = min_;
    tally.max = max_;
    const double offset = sums_.offset / finite_;
    tally.moments = {sums_.shift, offset, larger(sums_.m2 - sums_.offset * offset, 0.0), sums_.band};
    return tally;
  }

 private:
  template <class Word>
  WHYNAN_SHARED void add_finite(Word bits) {
    const Key key = reader_.key(bits);
    double value = reader_.value(bits);
    if constexpr (kScaled) value = scaled(value);
    add_counts(1, key < reader_.zero(), key == reader_.zero(), reader_.is_subnormal(bits), value);
    add_to_range(key);
    add_to_sums(value);
  }

  WHYNAN_SHARED double scaled(double value) {
    const double size = value < 0 ? -value : value;
    sums_ = in_band(sums_, size > 0x1p400 ? 1 : size > 0x1p-400 ? 0 : -1);
    return value * (sums_.band < 0 ? 0x1p600 : sums_.band > 0 ? 0x1p-600 : 1);
  }

  Reader reader_;
  uint32_t nan_ = 0, pos_inf_ = 0, neg_inf_ = 0, finite_ = 0, negative_ = 0, zero_ = 0, subnormal_ = 0;
  Key min_ = std::numeric_limits<Key>::max();
  Key max_ = std::numeric_limits<Key>::min();
  Moments sums_{0, 0, 0, kScaled ? -1 : 0};  // of the values less the shift, and of their squares
};

}  // namespace whynan::device
