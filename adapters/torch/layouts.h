#pragma once

#include <ATen/core/Tensor.h>

// Sparse, nested, quantized and mkldnn tensors are followed through the dense memory that holds their values.
// Origins belong to that memory, so they are shared with every view of it, such as `sparse.values()`.
namespace whynan::torch_adapter {

// A new dense tensor on that memory, made with no op. Integers of a type that whynan cannot read come as
// bytes. Undefined if there is no such memory on the host or a GPU. Call it under storage_mutex().
at::Tensor stored_values(const at::TensorBase& tensor, bool is_new = false);

// Whether an elementwise op on these inputs writes each stored value at the place where it read it.
bool keeps_order_of_values(c10::ArrayRef<at::Tensor> inputs);

// The same values, with axes of length 1 in front. Lineage pairs the elements of an input with those of an
// output only if its shape broadcasts to the output's, which a higher rank rules out.
at::Tensor with_rank(const at::Tensor& values, int64_t rank);

}  // namespace whynan::torch_adapter
