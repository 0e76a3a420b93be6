#pragma once

#include <cstdint>

namespace whynan {

// What is known of a tensor's values. Mergeable, so that lanes, threads, chunks and ranks share one
// reduction.
struct Health {
  // The bits are stored in traces. A field whose bit is clear is unknown, not zero.
  enum Field : uint32_t {
    kCount = 1U << 0,
    kFlags = 1U << 1,            // has_nan, has_pos_inf, has_neg_inf
    kLargest = 1U << 2,          // largest
    kNonFiniteCounts = 1U << 3,  // nan, neg_inf, pos_inf
    kSignCounts = 1U << 4,       // negative, zero, positive
    kSubnormal = 1U << 5,
    kRange = 1U << 6,    // min, max
    kMoments = 1U << 7,  // mean, variance()
    kChecked = kCount | kFlags | kLargest,
    kAll = 0xFF,
  };

  uint32_t known = 0;
  bool has_nan = false;
  bool has_pos_inf = false;
  bool has_neg_inf = false;
  int64_t count = 0;
  double largest = 0;  // the largest finite magnitude; 0 with no finite value

  int64_t nan = 0;
  int64_t neg_inf = 0;
  int64_t pos_inf = 0;
  int64_t negative = 0;  // finite; subnormals count by their sign
  int64_t zero = 0;
  int64_t positive = 0;
  int64_t subnormal = 0;

  // Of the finite values. With none, min is +inf, max is -inf, and the mean and the variance are NaN.
  double min = 0;
  double max = 0;
  double mean = 0;
  // What rounding took from a 64-bit integer beyond 2^53: the exact minimum is min + min_remainder.
  int32_t min_remainder = 0;
  int32_t max_remainder = 0;
  long double m2 = 0;  // the sum of squared deviations; wide, since it outgrows the variance

  [[nodiscard]] bool knows(uint32_t fields) const { return (known & fields) == fields; }
  [[nodiscard]] bool has_non_finite() const { return has_nan || has_pos_inf || has_neg_inf; }
  [[nodiscard]] int64_t finite() const { return negative + zero + positive; }
  [[nodiscard]] double variance() const;  // of the population
};

// The health of both sets of values together. It knows the fields that both know.
Health merge(const Health& a, const Health& b);

// The health of the same values with their signs flipped.
Health negate(const Health& health);

}  // namespace whynan
