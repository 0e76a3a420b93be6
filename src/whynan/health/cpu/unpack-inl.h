// Included once for each instruction set, hence the toggling guard.
#if defined(WHYNAN_HEALTH_CPU_UNPACK_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WHYNAN_HEALTH_CPU_UNPACK_INL_H_
#undef WHYNAN_HEALTH_CPU_UNPACK_INL_H_
#else
#define WHYNAN_HEALTH_CPU_UNPACK_INL_H_
#endif

#include <hwy/highway.h>

#include <limits>

#include "whynan/health/cpu/classify-inl.h"
#include "whynan/health/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace whynan::cpu::HWY_NAMESPACE {

// Turns a vector of bit patterns into vectors of reals, in any order. An 8-bit pattern first moves into the
// fields of a 16-bit carrier, where only the bias is wrong.
template <DType kType, bool kAnyValue>
class Unpacker {
  static constexpr FloatFormat kFormat = float_format(kType);

  static constexpr DType carrier() {
    if (kFormat.size() > 1) return kType;
    // float16 is preferred since it converts without denormals, which are slow on some processors.
    const bool fits_float16 = kFormat.exponent_bits < 5 || kType == DType::kFloat8E5M2;
    return fits_float16 ? DType::kFloat16 : DType::kBFloat16;
  }
  static constexpr DType kCarrier = carrier();
  static constexpr FloatFormat kCarrierFormat = float_format(kCarrier);

 public:
  using Real = RealOf<kType>;
  static constexpr int kParts = sizeof(Real) / kFormat.size();
  using Parts = std::array<Vector<Real>, kParts>;

  // A value is its unpacked real times this.
  static constexpr double kUnit =
      decode(float_format(DType::kFloat64), uint64_t{1023 + kCarrierFormat.bias - kFormat.bias} << 52);
  // With kAnyValue, exactly the finite values unpack to less than this. Not every target converts float16's
  // infinity to float's.
  static constexpr Real kFiniteLimit =
      kCarrier == DType::kFloat16 ? 65536 : std::numeric_limits<Real>::infinity();

  static HWY_INLINE Parts unpack(const std::byte* values) {
    const auto bits = load<BitsOf<kType>>(values);
    if constexpr (kParts == 1) {
      return {as<Real>(bits)};
    } else if constexpr (kType == DType::kFloat16) {
      return {load_float16(values), load_float16(values + 2 * kLanes<float>)};
    } else if constexpr (kType == DType::kBFloat16) {
      return {first_half(bits), second_half(bits)};
    } else {
      auto upper = to_carrier(as<uint16_t>(bits));
      auto lower = to_carrier(hn::ShiftLeft<8>(as<uint16_t>(bits)));
      if constexpr (kAnyValue && kType != DType::kFloat8E5M2) {
        const auto finite = Classifier<kType, Method::kAny>::is_finite(bits);
        const auto others = as<uint16_t>(hn::VecFromMask(Tag<uint8_t>(), hn::Not(finite)));
        upper = hn::Or(upper, top_bit_everywhere(others));
        lower = hn::Or(lower, top_bit_everywhere(hn::ShiftLeft<8>(others)));
      }
      return {first_half(upper), second_half(upper), first_half(lower), second_half(lower)};
    }
  }

 private:
  static HWY_INLINE Vector<uint16_t> top_bit_everywhere(Vector<uint16_t> lanes) {
    return as<uint16_t>(hn::BroadcastSignBit(as<int16_t>(lanes)));
  }

  // From the upper byte of each lane.
  static HWY_INLINE Vector<uint16_t> to_carrier(Vector<uint16_t> lanes) {
    if constexpr (!kFormat.has_sign()) {
      // The smallest power of two is a subnormal bfloat16.
      return hn::Max(hn::And(hn::ShiftRight<1>(lanes), splat<uint16_t>(0x7F80)), splat<uint16_t>(0x0040));
    } else {
      constexpr int kShift = kCarrierFormat.exponent_bits - kFormat.exponent_bits;
      const auto shifted = as<uint16_t>(hn::ShiftRight<kShift>(as<int16_t>(lanes)));
      return hn::And(shifted, splat<uint16_t>(0x8000 | 0x7F00 >> kShift));
    }
  }

#if HWY_TARGET == HWY_SCALAR  // a single lane has no halves, so narrow types are widened instead
  static Vector<float> load_float16(const std::byte* values);
  static Vector<float> first_half(Vector<uint16_t> lanes);
  static Vector<float> second_half(Vector<uint16_t> lanes);
#else
  using Halves = hn::Half<Tag<uint16_t>>;

  static HWY_INLINE Vector<float> from_float16(hn::Vec<Halves> half) {
    return hn::PromoteTo(Tag<float>(), hn::BitCast(hn::Rebind<hwy::float16_t, Halves>(), half));
  }
  static HWY_INLINE Vector<float> load_float16(const std::byte* values) {
    return from_float16(hn::LoadU(Halves(), reinterpret_cast<const uint16_t*>(values)));
  }
  static HWY_INLINE Vector<float> first_half(Vector<uint16_t> lanes) {
    if constexpr (kCarrier == DType::kFloat16) return from_float16(hn::LowerHalf(Halves(), lanes));
    return as<float>(hn::ShiftLeft<16>(as<uint32_t>(lanes)));
  }
  static HWY_INLINE Vector<float> second_half(Vector<uint16_t> lanes) {
    if constexpr (kCarrier == DType::kFloat16) return from_float16(hn::UpperHalf(Halves(), lanes));
    return as<float>(hn::And(as<uint32_t>(lanes), splat<uint32_t>(0xFFFF0000)));
  }
#endif
};

}  // namespace whynan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
