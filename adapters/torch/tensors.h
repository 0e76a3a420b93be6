#pragma once

#include <ATen/core/TensorBase.h>

#include "whynan/capture/c_api.h"

// Torch's tensors as whynan's operands.
namespace whynan::torch_adapter {

inline const WhynanApi* api = nullptr;

void prepare_tensors();

// whynan's record of the tensor's storage, which lives as long as that does.
void* storage_of(const c10::TensorImpl& tensor);

// False, and counted as unwatched, for a tensor whose elements cannot be read.
bool describe(const at::TensorBase& tensor, uint8_t flags, WhynanOperand& operand);

}  // namespace whynan::torch_adapter
