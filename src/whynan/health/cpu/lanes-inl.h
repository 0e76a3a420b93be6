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

template <DType kType>
using BitsOf = hwy::UnsignedFromSize<float_format(kType).size()>;

inline constexpr int64_t kCacheLine = 64;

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

// The processor's own prefetcher falls behind a loop that does more than read. Past the end this is harmless.
template <int64_t kBytes>
HWY_INLINE void prefetch_ahead(const std::byte* values) {
  constexpr int64_t kDistance = 2048;
  for (int64_t line = 0; line < kBytes; line += kCacheLine) __builtin_prefetch(values + kDistance + line);
}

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

// Counts the true lanes of a block's masks.
template <typename T>
class Counter {
 public:
  HWY_INLINE void add(Mask<T> mask) { count_ += static_cast<int64_t>(hn::CountTrue(Tag<T>(), mask)); }
  [[nodiscard]] HWY_INLINE int64_t total() const { return count_; }

 private:
  int64_t count_ = 0;
};

}  // namespace whynan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
