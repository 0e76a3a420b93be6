// Included once for each instruction set, hence the toggling guard.
#if defined(WHYNAN_HEALTH_CPU_WIDEN_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WHYNAN_HEALTH_CPU_WIDEN_INL_H_
#undef WHYNAN_HEALTH_CPU_WIDEN_INL_H_
#else
#define WHYNAN_HEALTH_CPU_WIDEN_INL_H_
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <bit>

#include "whynan/health/cpu/kernels.h"
#include "whynan/health/cpu/lanes-inl.h"

// Conversion to double, for small tensors, the ends of rows and integers. These loops are left to the
// compiler, which vectorises them for each instruction set.
HWY_BEFORE_NAMESPACE();
namespace whynan::cpu::HWY_NAMESPACE {

template <DType kType>
void widen_floats(const std::byte* HWY_RESTRICT values, int64_t count, double* HWY_RESTRICT out) {
  using Bits = BitsOf<kType>;
  if constexpr (kType == DType::kFloat64) {
    std::memcpy(out, values, count * sizeof(double));
  } else if constexpr (kType == DType::kFloat32) {
    for (int64_t i = 0; i < count; ++i) out[i] = load_one<float>(values, i);
  } else if constexpr (kType == DType::kBFloat16) {
    for (int64_t i = 0; i < count; ++i)
      out[i] = std::bit_cast<float>(uint32_t{load_one<Bits>(values, i)} << 16);
  } else if constexpr (kType == DType::kFloat16) {
    for (int64_t i = 0; i < count; ++i) {
      // In a float's fields the value is 2^112 too small, unless its exponent is all ones and must stay so.
      const uint32_t bits = load_one<Bits>(values, i);
      const uint32_t top = (bits & 0x7C00) == 0x7C00 ? 0x7F800000 : 0;
      const uint32_t spread = (bits & 0x8000) << 16 | top | (bits & 0x7FFF) << 13;
      out[i] = static_cast<double>(std::bit_cast<float>(spread)) * 0x1p112;
    }
  } else {
    for (int64_t i = 0; i < count; ++i) out[i] = kByteValues<kType>[load_one<Bits>(values, i)];
  }
}

template <typename T, bool kIsBool>
IntegerSums widen_integers(const std::byte* HWY_RESTRICT values, int64_t count, double* HWY_RESTRICT out) {
  using Unsigned = hwy::MakeUnsigned<T>;
  T min = hwy::HighestValue<T>();
  T max = hwy::LowestValue<T>();
  uint32_t negative = 0;
  uint32_t zero = 0;
  for (int64_t i = 0; i < count; ++i) {
    const T value = kIsBool ? load_one<T>(values, i) != 0 : load_one<T>(values, i);
    min = std::min(min, value);
    max = std::max(max, value);
    if constexpr (std::is_signed_v<T>) negative += value < 0;
    zero += value == 0;
  }
  for (int64_t i = 0; i < count; ++i) {
    const T value = kIsBool ? load_one<T>(values, i) != 0 : load_one<T>(values, i);
    out[i] =
        static_cast<double>(static_cast<Unsigned>(static_cast<Unsigned>(value) - static_cast<Unsigned>(min)));
  }
  return {negative, zero, static_cast<long double>(min), static_cast<long double>(max)};
}

}  // namespace whynan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
