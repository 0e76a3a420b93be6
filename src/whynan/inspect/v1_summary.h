#pragma once

#include "whynan/inspect/summary.h"

// What the vectors of tfdbg's first debug ops say. Both throw Error for a vector of the wrong length.
namespace whynan::inspect {

struct Bounds {
  float lower, upper;
};

Summary summary_of_nan_count(const tf::Tensor& vector);
// DebugNumericSummary counts a finite value beyond its bounds as infinite. With no `bounds`, that shows only
// where no value of a sign is left.
Summary summary_of_vector(const tf::Tensor& vector, const Bounds* bounds);

}  // namespace whynan::inspect
