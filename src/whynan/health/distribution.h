#pragma once

#include <span>
#include <vector>

#include "whynan/tensor/tensor_view.h"

// Where a CPU tensor's finite values lie. Like the scans, these throw std::invalid_argument for any other.
namespace whynan {

// TensorFlow's: 0, ±1e-12 · 1.1ⁿ up to 1e20, and ±DBL_MAX, ascending. A value belongs to the first limit
// above it.
std::span<const double> bucket_limits();

struct Histogram {
  std::vector<int64_t> buckets;  // those that are not empty, ascending, as indices of bucket_limits()
  std::vector<int64_t> counts;
  double min = 0;  // with no value, DBL_MAX
  double max = 0;  // and -DBL_MAX
  double sum = 0;
  double squares = 0;
  int64_t left_out = 0;  // NaN and infinite values
};

Histogram histogram_of(const TensorView& tensor);
// The same for about `most` values of a larger tensor, in runs that are spread evenly over it.
Histogram sampled_histogram_of(const TensorView& tensor, int64_t most);
Histogram merge(const Histogram& a, const Histogram& b);

// Up to this many values are summed one by one, in the order of memory, which gives TensorFlow's very bits.
inline constexpr int64_t kSummedInOrder = 65536;

struct Moments {
  double mean = 0;
  double variance = 0;
};
// By two plain passes in double, which may overflow.
Moments moments_in_order(const TensorView& tensor);

struct Beyond {
  int64_t below = 0;  // at or below the lower bound
  int64_t above = 0;  // of the rest, at or above the upper one
};
Beyond count_beyond(const TensorView& tensor, double lower, double upper);

}  // namespace whynan
