#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <limits>

#include "whynan/tensor/dtype.h"

namespace whynan {

// Which bit patterns of a float format are not numbers.
enum class Specials : uint8_t {
  kIeee,             // the top exponent holds the infinities and NaN
  kAllOnesNan,       // "fn": no infinity, and the top magnitude is NaN
  kNegativeZeroNan,  // "fnuz": no infinity, and the pattern of -0 is NaN
  kExponentOnly,     // "fnu": no sign, no zero and no infinity, and the top pattern is NaN
};

// A magnitude is a bit pattern without its sign. Magnitudes sort as their values do.
struct FloatFormat {
  int exponent_bits = 0;
  int mantissa_bits = 0;
  int bias = 0;
  Specials specials = Specials::kIeee;

  [[nodiscard]] constexpr bool has_sign() const { return specials != Specials::kExponentOnly; }
  [[nodiscard]] constexpr bool has_infinity() const { return specials == Specials::kIeee; }
  [[nodiscard]] constexpr int size() const { return (exponent_bits + mantissa_bits + 7) / 8; }
  [[nodiscard]] constexpr uint64_t magnitude_mask() const {
    return (uint64_t{1} << (exponent_bits + mantissa_bits)) - 1;
  }
  [[nodiscard]] constexpr uint64_t sign_bit() const { return has_sign() ? magnitude_mask() + 1 : 0; }
  [[nodiscard]] constexpr uint64_t smallest_normal() const {
    return has_sign() ? uint64_t{1} << mantissa_bits : 0;
  }
  [[nodiscard]] constexpr uint64_t largest_finite() const {
    if (has_infinity()) return magnitude_mask() - smallest_normal();
    return specials == Specials::kNegativeZeroNan ? magnitude_mask() : magnitude_mask() - 1;
  }
};

// All zero unless `dtype` is a real float type.
constexpr FloatFormat float_format(DType dtype) {
  // clang-format off
  switch (dtype) {
    case DType::kFloat64:           return {11, 52, 1023, Specials::kIeee};
    case DType::kFloat32:           return {8, 23, 127, Specials::kIeee};
    case DType::kFloat16:           return {5, 10, 15, Specials::kIeee};
    case DType::kBFloat16:          return {8, 7, 127, Specials::kIeee};
    case DType::kFloat8E4M3FN:      return {4, 3, 7, Specials::kAllOnesNan};
    case DType::kFloat8E4M3FNUZ:    return {4, 3, 8, Specials::kNegativeZeroNan};
    case DType::kFloat8E5M2:        return {5, 2, 15, Specials::kIeee};
    case DType::kFloat8E5M2FNUZ:    return {5, 2, 16, Specials::kNegativeZeroNan};
    case DType::kFloat8E8M0FNU:     return {8, 0, 127, Specials::kExponentOnly};
    case DType::kFloat8E4M3:        return {4, 3, 7, Specials::kIeee};
    case DType::kFloat8E3M4:        return {3, 4, 3, Specials::kIeee};
    case DType::kFloat8E4M3B11FNUZ: return {4, 3, 11, Specials::kNegativeZeroNan};
    default:                        return {};
  }
  // clang-format on
}

// The value of a bit pattern. Uses integer arithmetic alone, which denormals-are-zero cannot touch.
constexpr double decode(const FloatFormat& format, uint64_t bits) {
  if (format.size() == sizeof(double)) return std::bit_cast<double>(bits);
  constexpr uint64_t kInfinity = std::bit_cast<uint64_t>(std::numeric_limits<double>::infinity());
  constexpr uint64_t kNan = kInfinity | uint64_t{1} << 51;
  const uint64_t sign = (bits & format.sign_bit()) != 0 ? uint64_t{1} << 63 : 0;
  uint64_t magnitude = bits & format.magnitude_mask();
  if (magnitude > format.largest_finite()) {
    const bool infinite = format.has_infinity() && magnitude == format.largest_finite() + 1;
    return std::bit_cast<double>(sign | (infinite ? kInfinity : kNan));
  }
  int rebias = 1023 - format.bias;
  if (magnitude < format.smallest_normal()) {
    if (magnitude == 0) {
      const bool nan = sign != 0 && format.specials == Specials::kNegativeZeroNan;
      return std::bit_cast<double>(sign | (nan ? kNan : 0));
    }
    const int missing = std::countl_zero(magnitude) - std::countl_zero(format.smallest_normal());
    magnitude <<= missing;
    rebias -= missing;
  }
  const uint64_t widened = magnitude << (52 - format.mantissa_bits);
  return std::bit_cast<double>(sign | (widened + (static_cast<uint64_t>(rebias) << 52)));
}

// The value of each pattern of an 8-bit format.
template <DType kType>
inline constexpr std::array<double, 256> kByteValues = [] {
  std::array<double, 256> values{};
  for (uint64_t bits = 0; bits < values.size(); ++bits) values[bits] = decode(float_format(kType), bits);
  return values;
}();

}  // namespace whynan
