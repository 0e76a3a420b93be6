#pragma once

#include "whynan/scan/values.h"

namespace whynan::scan {

struct Tolerance {
  double relative = 0;
  double absolute = 0;
};

// What a cast from either type to the other may change, by rounding or by truncation.
Tolerance tolerance_for(DType a, DType b);

// Positions count values, in row-major order.
struct Distance {
  struct Peak {
    double error = 0;  // infinite where a NaN or an infinity has no match
    int64_t position = 0;
  };

  Peak absolute;
  Peak relative;  // to the larger magnitude
  int64_t beyond = 0;
  int64_t first_beyond = 0;
  double first_a = 0;
  double first_b = 0;
  Health health;  // of `b`
};

// For tensors with the same number of values. Memory does not grow with them. Throws Error.
Distance measure(const weights::StoredTensor& a, const weights::StoredTensor& b, Tolerance tolerance);

}  // namespace whynan::scan
