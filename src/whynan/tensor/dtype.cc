#include "whynan/tensor/dtype.h"

#include <array>
#include <bit>
#include <cstddef>
#include <cstring>
#include <limits>

#include "whynan/tensor/float_format.h"

namespace whynan {
namespace {

static_assert(std::endian::native == std::endian::little, "whynan reads tensors as little-endian");

constexpr DTypeInfo real(std::string_view name, DType dtype) {
  const FloatFormat format = float_format(dtype);
  return {name,
          DTypeKind::kFloat,
          format.size(),
          dtype,
          decode(format, format.largest_finite()),
          decode(format, format.smallest_normal()),
          1.0 / static_cast<double>(uint64_t{1} << format.mantissa_bits)};
}

constexpr DTypeInfo complex(std::string_view name, DType part) {
  DTypeInfo row = real(name, part);
  row.kind = DTypeKind::kComplex;
  row.size *= 2;
  return row;
}

template <typename T>
constexpr DTypeInfo integer(std::string_view name, DType dtype) {
  const DTypeKind kind = std::is_signed_v<T> ? DTypeKind::kSigned : DTypeKind::kUnsigned;
  return {name, kind, sizeof(T), dtype, static_cast<double>(std::numeric_limits<T>::max()), 1, 1};
}

// In the order of the enum.
constexpr std::array<DTypeInfo, kDTypeCount> kRows = {
    DTypeInfo{"unknown", DTypeKind::kUnknown, 0, DType::kUnknown, 0, 0, 0},
    real("float64", DType::kFloat64),
    real("float32", DType::kFloat32),
    real("float16", DType::kFloat16),
    real("bfloat16", DType::kBFloat16),
    real("float8_e4m3fn", DType::kFloat8E4M3FN),
    real("float8_e4m3fnuz", DType::kFloat8E4M3FNUZ),
    real("float8_e5m2", DType::kFloat8E5M2),
    real("float8_e5m2fnuz", DType::kFloat8E5M2FNUZ),
    real("float8_e8m0fnu", DType::kFloat8E8M0FNU),
    real("float8_e4m3", DType::kFloat8E4M3),
    real("float8_e3m4", DType::kFloat8E3M4),
    real("float8_e4m3b11fnuz", DType::kFloat8E4M3B11FNUZ),
    integer<int8_t>("int8", DType::kInt8),
    integer<int16_t>("int16", DType::kInt16),
    integer<int32_t>("int32", DType::kInt32),
    integer<int64_t>("int64", DType::kInt64),
    integer<uint8_t>("uint8", DType::kUInt8),
    integer<uint16_t>("uint16", DType::kUInt16),
    integer<uint32_t>("uint32", DType::kUInt32),
    integer<uint64_t>("uint64", DType::kUInt64),
    DTypeInfo{"bool", DTypeKind::kBool, 1, DType::kBool, 1, 1, 1},
    complex("complex32", DType::kFloat16),
    complex("complex64", DType::kFloat32),
    complex("complex128", DType::kFloat64),
};

uint64_t load_bits(const void* element, int size) {
  uint64_t bits = 0;
  std::memcpy(&bits, element, size);
  return bits;
}

double load_complex(const DTypeInfo& row, const void* element) {
  const FloatFormat format = float_format(row.part);
  const uint64_t first = load_bits(element, format.size());
  const uint64_t second = load_bits(static_cast<const std::byte*>(element) + format.size(), format.size());
  // The magnitudes of NaN sort above all others.
  const bool second_wins = (second & format.magnitude_mask()) > (first & format.magnitude_mask());
  return decode(format, second_wins ? second : first);
}

}  // namespace

const DTypeInfo& info(DType dtype) {
  const auto index = static_cast<size_t>(dtype);
  return kRows[index < kRows.size() ? index : 0];
}

std::optional<DType> dtype_named(std::string_view name) {
  for (size_t index = 1; index < kRows.size(); ++index) {
    if (kRows[index].name == name) return static_cast<DType>(index);
  }
  return std::nullopt;
}

double load_element(DType dtype, const void* element) {
  const DTypeInfo& row = info(dtype);
  switch (row.kind) {
    case DTypeKind::kFloat:
      return decode(float_format(dtype), load_bits(element, row.size));
    case DTypeKind::kSigned: {
      const int unused = 64 - 8 * row.size;
      return static_cast<double>(static_cast<int64_t>(load_bits(element, row.size) << unused) >> unused);
    }
    case DTypeKind::kUnsigned:
      return static_cast<double>(load_bits(element, row.size));
    case DTypeKind::kBool:
      return load_bits(element, 1) != 0 ? 1 : 0;
    case DTypeKind::kComplex:
      return load_complex(row, element);
    case DTypeKind::kUnknown:
      break;
  }
  return std::numeric_limits<double>::quiet_NaN();
}

}  // namespace whynan
