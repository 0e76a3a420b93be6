#pragma once

#include "whynan/health/device/prober.h"

// Single scans of CUDA tensors, from any thread. A failure of CUDA is an Error.
namespace whynan::device {

// Waits for the result.
Health scan_now(const TensorView& tensor, Depth depth, void* stream);

// Does not wait: `vector` is device memory, filled in the order of the stream.
void to_python_later(const TensorView& tensor, const VectorRecipe& recipe, void* vector, void* stream);

}  // namespace whynan::device
