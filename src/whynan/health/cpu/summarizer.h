#pragma once

#include <cstdint>
#include <limits>
#include <span>

#include "whynan/health/cpu/kernels.h"
#include "whynan/health/health.h"
#include "whynan/tensor/layout.h"

namespace whynan::cpu {

// A Health in the making. The numbers are wide, so that 64-bit integers are exact, and so that merging
// thousands of blocks loses nothing.
struct Tally {
  int64_t nan = 0;
  int64_t neg_inf = 0;
  int64_t pos_inf = 0;
  int64_t finite = 0;
  int64_t negative = 0;
  int64_t zero = 0;
  int64_t subnormal = 0;
  long double min = std::numeric_limits<long double>::infinity();
  long double max = -std::numeric_limits<long double>::infinity();
  long double mean_above_min = 0;  // precise to the spread of the values, however far they are from zero
  long double m2 = 0;
};

// Both functions work whatever the thread's floating-point environment, and leave it as it was.

// Of the values numbered [begin, end). With `precise`, narrow floats are summed in double rather than float.
Tally tally(const Layout& layout, int64_t begin, int64_t end, const Kernels& kernels, bool precise);
// Of all the parts together, each value taken `repeats` times.
Health to_health(const Tally& first, std::span<const Tally> others, int64_t repeats);

}  // namespace whynan::cpu
