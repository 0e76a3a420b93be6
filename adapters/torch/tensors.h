#pragma once

#include <ATen/core/TensorBase.h>

#include <mutex>

#include "whynan/capture/c_api.h"

// Torch's tensors as whynan's operands.
namespace whynan::torch_adapter {

inline const WhynanApi* api = nullptr;
inline uint8_t host_device = 0;  // see WhynanApi

void prepare_tensors();

// whynan's record of the tensor's storage, which stays its own as long as that lives.
void* pinned_storage_of(const c10::TensorImpl& tensor);

// Held around the calls below.
std::mutex& storage_mutex();

// See StorageTable.
void pin(const at::TensorBase& tensor);

// False, and counted as unwatched, for a tensor whose elements cannot be read. `is_new` if an op just made
// it.
bool describe(const at::TensorBase& tensor, bool is_new, WhynanOperand& operand);

}  // namespace whynan::torch_adapter
