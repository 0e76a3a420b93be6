#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace whynan {

// The numbers are stored in traces: add at the end, never renumber.
enum class DType : uint8_t {
  kUnknown = 0,
  kFloat64 = 1,
  kFloat32 = 2,
  kFloat16 = 3,
  kBFloat16 = 4,
  kFloat8E4M3FN = 5,
  kFloat8E4M3FNUZ = 6,
  kFloat8E5M2 = 7,
  kFloat8E5M2FNUZ = 8,
  kFloat8E8M0FNU = 9,
  kFloat8E4M3 = 10,
  kFloat8E3M4 = 11,
  kFloat8E4M3B11FNUZ = 12,
  kInt8 = 13,
  kInt16 = 14,
  kInt32 = 15,
  kInt64 = 16,
  kUInt8 = 17,
  kUInt16 = 18,
  kUInt32 = 19,
  kUInt64 = 20,
  kBool = 21,
  kComplex32 = 22,
  kComplex64 = 23,
  kComplex128 = 24,
};
inline constexpr int kDTypeCount = 25;

enum class DTypeKind : uint8_t { kUnknown, kFloat, kSigned, kUnsigned, kBool, kComplex };

struct DTypeInfo {
  std::string_view name;  // as NumPy, ml_dtypes and torch spell it
  DTypeKind kind;
  int size;  // bytes of one element
  // The limits below are those of `part` for a complex type.
  DType part;  // the type of the real part; the type itself unless complex
  double largest;
  double smallest_normal;
  double epsilon;
};

// A number outside the enum, as a newer trace may hold, gives the row of kUnknown.
const DTypeInfo& info(DType dtype);
std::optional<DType> dtype_named(std::string_view name);

// Whether the type can hold a NaN: floats and complex numbers.
constexpr bool is_inexact(DType dtype) {
  return (dtype >= DType::kFloat64 && dtype <= DType::kFloat8E4M3B11FNUZ) ||
         (dtype >= DType::kComplex32 && dtype <= DType::kComplex128);
}

// One element as a double, whatever the alignment and the denormal mode. A NaN keeps its sign. A complex
// element gives its NaN part, or else its part of larger magnitude.
double load_element(DType dtype, const void* element);

}  // namespace whynan
