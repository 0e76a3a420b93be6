#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "whynan/tensor/dtype.h"

// The boundary between the SIMD code, which is compiled once for each instruction set, and the rest. Every
// kernel reads adjacent values at any alignment.
namespace whynan::cpu {

// Without initialisers, so that an array of them costs nothing to declare.
struct Extremes {
  enum Found : uint32_t { kNan = 1, kPosInf = 2, kNegInf = 4 };
  double largest;
  uint32_t found;
};

inline Extremes merge(Extremes a, Extremes b) {
  // Compared as integers, which denormals-are-zero cannot touch.
  const bool b_is_larger = std::bit_cast<uint64_t>(b.largest) > std::bit_cast<uint64_t>(a.largest);
  return {b_is_larger ? b.largest : a.largest, a.found | b.found};
}

// Moments are summed over deviations, (value - center) * scale. The center keeps the variance from
// cancelling, and the scale, a power of two, keeps the squares from overflowing or vanishing.
struct Frame {
  double center = 0;
  double scale = 1;
  uint64_t smallest_normal = 0;  // as a bit pattern of the type that the kernel reads
};

struct BlockSums {
  // Where the block holds what the method assumed away, one of these is set and the rest is meaningless.
  bool met_non_finite = false;
  bool met_below_normal = false;

  int64_t nan = 0;
  int64_t neg_inf = 0;
  int64_t pos_inf = 0;
  int64_t negative = 0;
  int64_t zero = 0;
  int64_t subnormal = 0;
  double min = 0;
  double max = 0;
  double scaled_center = 0;  // center * scale, as the kernel rounded it
  double deviations = 0;
  double squares = 0;
};

struct IntegerSums {
  int64_t negative = 0;
  int64_t zero = 0;
  long double min = 0;
  long double max = 0;
};

// Four stretches of values, which are read in step since one core gets more from memory that way.
struct Block {
  static constexpr int kStreams = 4;
  static constexpr int64_t kGrainBytes = 64;

  const std::byte* first;
  int64_t gap;         // from the start of one stretch to that of the next
  int64_t bytes_each;  // a whole number of grains, and at most kMaxBytesEach

  static constexpr int64_t kMaxBytesEach = 16384;  // so that a count fits a 16-bit lane

  // The length of the longest four stretches that fit in `bytes`.
  static constexpr int64_t quarter(int64_t bytes) { return bytes / (kStreams * kGrainBytes) * kGrainBytes; }
  [[nodiscard]] constexpr int64_t bytes() const { return kStreams * bytes_each; }
};

// How much a block kernel takes for granted; the more, the faster. All but the last assume finite values.
enum class Method : uint8_t {
  kNormal,      // no zero or subnormal, and a scale of 1; for float32 and float64
  kUncentered,  // a center of 0 and a scale of 1; for narrower types, where zeros and subnormals are common
  kFinite,
  kAny,
};
inline constexpr int kMethodCount = 4;

using CheckKernel = Extremes (*)(const std::byte* values, int64_t count);
using BlockKernel = BlockSums (*)(const Block& block, const Frame& frame);

// Null where a kernel does not apply to the type, and all null for complex and unknown types.
struct TypeKernels {
  int64_t value_size = 0;
  CheckKernel check = nullptr;                  // of one value or more
  std::array<BlockKernel, kMethodCount> sum{};  // by Method
  void (*widen)(const std::byte* values, int64_t count, double* out) = nullptr;
  // Writes each value less the minimum, so that close 64-bit integers stay distinct.
  IntegerSums (*widen_integers)(const std::byte* values, int64_t count, double* out) = nullptr;

  [[nodiscard]] BlockKernel sum_by(Method method) const { return sum[static_cast<size_t>(method)]; }
};

// Finds a finite double's histogram bucket by one lookup. A cell is a 16th of a binade, so it holds at most
// one limit. Its entry has the number of smaller limits in the high bits, and in the low ones what carries
// into them from that limit on.
struct BucketGrid {
  static constexpr int kLowBits = 48;
  static constexpr int64_t kLeast = std::bit_cast<int64_t>(0x1p-40);
  static constexpr int64_t kMax = std::bit_cast<int64_t>(0x1p67) - 1;
  static constexpr int64_t kFirstPositive = 776;  // the bucket of 0

  std::array<int64_t, ((kMax - kLeast) >> kLowBits) + 1> cells;
};

struct BucketSums {
  double min, max, sum, squares;
};

struct BoundCounts {
  int64_t below, above;
};

// Over the pairs of which both values are finite.
struct PairSums {
  int64_t count, unequal;
  double squared_error, squares, reference_sum, reference_squares, largest_reference;
};

struct Kernels {
  std::string_view name;
  // Both take one finite value or more.
  BucketSums (*find_buckets)(const double* values, int64_t count, const BucketGrid& grid, int64_t* buckets);
  // A value at or below `lower` does not count again as at or above `upper`.
  BoundCounts (*count_beyond)(const double* values, int64_t count, double lower, double upper);
  PairSums (*compare)(const double* values, const double* references, int64_t count);
  std::array<TypeKernels, kDTypeCount> by_type;

  [[nodiscard]] const TypeKernels& of(DType dtype) const {
    const auto index = static_cast<size_t>(dtype);
    return by_type[index < by_type.size() ? index : 0];
  }
};

// One for each instruction set that this processor has, the best first.
std::vector<const Kernels*> available_kernels();
// The best for an empty name. Throws std::invalid_argument for a set that is not available.
const Kernels& kernels_named(std::string_view name);

// Null until the first scan. Tests set it to reach every instruction set.
extern std::atomic<const Kernels*> chosen_kernels;
const Kernels& choose_kernels();

inline const Kernels& active_kernels() {
  const Kernels* chosen = chosen_kernels.load(std::memory_order_relaxed);
  return chosen != nullptr ? *chosen : choose_kernels();
}

}  // namespace whynan::cpu
