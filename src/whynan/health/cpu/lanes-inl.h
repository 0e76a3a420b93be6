// Included once for each instruction set, hence the toggling guard.
#if defined(WHYNAN_HEALTH_CPU_LANES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WHYNAN_HEALTH_CPU_LANES_INL_H_
#undef WHYNAN_HEALTH_CPU_LANES_INL_H_
#else
#define WHYNAN_HEALTH_CPU_LANES_INL_H_
#endif

#include <hwy/highway.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "whynan/tensor/float_format.h"

// Classes that hold vectors spell out their constructors: g++ compiles an implicit one for the baseline
// target.
HWY_BEFORE_NAMESPACE();
namespace whynan::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <typename T>
using Tag = hn::ScalableTag<T>;
template <typename T>
using Vector = hn::Vec<Tag<T>>;
template <typename T>
using Mask = hn::Mask<Tag<T>>;
template <typename T>
inline constexpr int64_t kLanes = hn::MaxLanes(Tag<T>());
template <typename T>
inline constexpr int64_t kVectorBytes = kLanes<T>* int64_t{sizeof(T)};

template <DType kType>
using BitsOf = hwy::UnsignedFromSize<float_format(kType).size()>;
// The type in which a format's moments are summed.
template <DType kType>
using RealOf = std::conditional_t<kType == DType::kFloat64, double, float>;

template <typename T>
HWY_INLINE Vector<T> load(const std::byte* values) {
  return hn::LoadU(Tag<T>(), reinterpret_cast<const T*>(values));
}

template <typename T>
HWY_INLINE T load_one(const std::byte* values, int64_t index) {
  T value;
  std::memcpy(&value, values + index * sizeof(T), sizeof(T));
  return value;
}

template <typename T, typename Value>
HWY_INLINE Vector<T> splat(Value value) {
  return hn::Set(Tag<T>(), static_cast<T>(value));
}

template <typename T, typename V>
HWY_INLINE Vector<T> as(V vector) {
  return hn::BitCast(Tag<T>(), vector);
}

// The processor's own prefetcher is not enough. A loop that only reads does best with many lines on their way
// to the second-level cache, and one that computes with a few on their way to the first. Past the end of the
// tensor, both are harmless.
HWY_INLINE void prefetch_far(const std::byte* at) { __builtin_prefetch(at + 2048, 0, 2); }
HWY_INLINE void prefetch_near(const std::byte* at) { __builtin_prefetch(at + 512, 0, 3); }

template <typename T>
HWY_INLINE std::array<T, kLanes<T>> lanes_of(Vector<T> vector) {
  std::array<T, kLanes<T>> lanes;
  hn::StoreU(vector, Tag<T>(), lanes.data());
  return lanes;
}

// Highway 1.0 cannot reduce narrow lanes on every target. Compilers vectorise the loops.
template <typename T>
HWY_INLINE T max_lane(Vector<T> vector) {
  if constexpr (sizeof(T) >= 4) {
    return hn::GetLane(hn::MaxOfLanes(Tag<T>(), vector));
  } else {
    T result = hwy::LowestValue<T>();
    for (const T lane : lanes_of<T>(vector)) result = lane > result ? lane : result;
    return result;
  }
}

template <typename T>
HWY_INLINE T min_lane(Vector<T> vector) {
  if constexpr (sizeof(T) >= 4) {
    return hn::GetLane(hn::MinOfLanes(Tag<T>(), vector));
  } else {
    T result = hwy::HighestValue<T>();
    for (const T lane : lanes_of<T>(vector)) result = lane < result ? lane : result;
    return result;
  }
}

// Counts the true lanes of a block's masks. Where masks are vectors, a true lane is -1 and can be subtracted,
// unless the lanes are too narrow to hold a block's count.
template <typename T>
class Counter {
 public:
  HWY_INLINE Counter() : lanes_(splat<Lane>(0)) {}

  template <typename M>
  HWY_INLINE void add(M mask) {
    auto own = hn::RebindMask(Tag<Lane>(), mask);
#if HWY_TARGET == HWY_AVX3 && HWY_COMPILER_GCC_ACTUAL
    // g++ 12 fuses the comparison with widening its mask, and then spills the narrow mask but reloads it
    // wide.
    asm("" : "+k"(own.raw));
#endif
    if constexpr (HWY_TARGET == HWY_AVX3 || sizeof(T) == 1) {
      count_ += static_cast<int64_t>(hn::CountTrue(Tag<Lane>(), own));
    } else {
      lanes_ = hn::Sub(lanes_, hn::VecFromMask(Tag<Lane>(), own));
    }
  }

  HWY_INLINE void add_top_bits(Vector<T> bits) {
    lanes_ = hn::Add(lanes_, hn::ShiftRight<8 * sizeof(T) - 1>(bits));
  }

  [[nodiscard]] HWY_INLINE int64_t total() const {
    int64_t total = count_;
    for (const Lane lane : lanes_of<Lane>(lanes_)) total += static_cast<int64_t>(lane);
    return total;
  }

 private:
  using Lane = hwy::MakeUnsigned<T>;
  Vector<Lane> lanes_;
  int64_t count_ = 0;
};

}  // namespace whynan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
