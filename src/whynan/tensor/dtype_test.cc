#include "whynan/tensor/dtype.h"

#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cfloat>
#include <cmath>
#include <limits>

namespace whynan {
namespace {

constexpr float kInf = std::numeric_limits<float>::infinity();

template <typename T>
double load(DType dtype, T element) {
  return load_element(dtype, &element);
}

TEST(DType, EveryRowIsFoundByItsName) {
  for (int number = 1; number < kDTypeCount; ++number) {
    const auto dtype = static_cast<DType>(number);
    const DTypeInfo& row = info(dtype);
    EXPECT_EQ(dtype_named(row.name), dtype);
    EXPECT_EQ(row.part != dtype, row.kind == DTypeKind::kComplex) << row.name;
    EXPECT_EQ(is_inexact(dtype), row.kind == DTypeKind::kFloat || row.kind == DTypeKind::kComplex);
  }
  EXPECT_EQ(dtype_named("float128"), std::nullopt);
  EXPECT_EQ(info(static_cast<DType>(200)).kind, DTypeKind::kUnknown);
}

TEST(DType, Limits) {
  EXPECT_EQ(info(DType::kFloat64).largest, DBL_MAX);
  EXPECT_EQ(info(DType::kComplex64).smallest_normal, FLT_MIN);
  EXPECT_EQ(info(DType::kFloat32).epsilon, FLT_EPSILON);
  EXPECT_EQ(info(DType::kFloat16).largest, 65504);
  EXPECT_EQ(info(DType::kFloat8E4M3FN).largest, 448);
  EXPECT_EQ(info(DType::kFloat8E4M3FNUZ).largest, 240);
  EXPECT_EQ(info(DType::kFloat8E8M0FNU).smallest_normal, 0x1p-127);
}

TEST(LoadElement, AgreesWithTheProcessorOnFloat32) {
  for (uint64_t bits = 0; bits <= UINT32_MAX; bits += bits < 1000 ? 1 : 65521) {
    const auto value = std::bit_cast<float>(static_cast<uint32_t>(bits));
    const double loaded = load(DType::kFloat32, value);
    ASSERT_TRUE(std::isnan(value) ? std::isnan(loaded) : loaded == value) << bits;
    ASSERT_EQ(std::signbit(loaded), std::signbit(value));
  }
}

TEST(LoadElement, NarrowFloats) {
  EXPECT_EQ(load<uint16_t>(DType::kFloat16, 0x8001), -0x1p-24);
  EXPECT_EQ(load<uint16_t>(DType::kFloat16, 0xFC00), -kInf);
  EXPECT_EQ(load<uint16_t>(DType::kBFloat16, 0x3FC0), 1.5);
  EXPECT_TRUE(std::isnan(load<uint8_t>(DType::kFloat8E4M3FN, 0x7F)));
  EXPECT_TRUE(std::isnan(load<uint8_t>(DType::kFloat8E5M2FNUZ, 0x80)));
  EXPECT_EQ(load<uint8_t>(DType::kFloat8E8M0FNU, 0x80), 2);
}

TEST(LoadElement, IntegersAndComplex) {
  EXPECT_EQ(load<int16_t>(DType::kInt16, -300), -300);
  EXPECT_EQ(load<uint64_t>(DType::kUInt64, UINT64_MAX), 0x1p64);
  EXPECT_EQ(load<uint8_t>(DType::kBool, 7), 1);
  EXPECT_EQ(load(DType::kComplex64, std::array{1.0F, -2.0F}), -2);
  EXPECT_TRUE(std::isnan(load(DType::kComplex64, std::array{kInf, std::nanf("")})));
}

}  // namespace
}  // namespace whynan
