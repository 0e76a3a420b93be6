#pragma once

#include "whynan/tensor/tensor_view.h"

namespace whynan {

// XXH3-64 of the elements in row-major order, whatever the strides.
uint64_t content_hash(const TensorView& tensor);

}  // namespace whynan
