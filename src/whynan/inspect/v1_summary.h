#pragma once

#include "whynan/inspect/summary.h"

// What the vectors of tfdbg's first debug ops say. Both throw Error for a vector of the wrong length.
namespace whynan::inspect {

using tfdbg::Bounds;

Summary summary_of_nan_count(const tf::Tensor& vector);
Summary summary_of_vector(const tf::Tensor& vector, const Bounds* bounds);

}  // namespace whynan::inspect
