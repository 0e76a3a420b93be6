#pragma once

#include "whynan/tensor/tensor_view.h"

namespace whynan {

// How far a tensor is from a reference, over the places where both are finite. Sizes are root mean squares.
struct Difference {
  int64_t count = 0;
  int64_t unequal = 0;
  double error = 0;
  double size = 0;
  double reference_size = 0;
  double reference_mean = 0;
  double reference_spread = 0;  // its standard deviation
  double largest_reference = 0;
};

// Both are on the host, and have the same shape and the same order in memory. Their types may differ.
// Throws std::invalid_argument if they cannot be read.
Difference difference(const TensorView& tensor, const TensorView& reference);

}  // namespace whynan
