#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>

#include <mutex>

#include "whynan/record/c_api.h"

// Torch's tensors as whynan's operands.
namespace whynan::torch_adapter {

inline const WhynanApi* api = nullptr;
inline uint8_t host_device = 0;  // see WhynanApi

void prepare_tensors();

// whynan's record of the tensor's storage, which stays its own as long as that lives.
void* pinned_storage_of(const c10::TensorImpl& tensor);

// While it lives, an op goes straight to its kernel: no graph, no autocast, no Python, and not to us.
class OnlyKernels {
  c10::impl::ExcludeDispatchKeyGuard exclude_{
      c10::DispatchKeySet(c10::DispatchKeySet::FULL) -
      c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::Python)};
  c10::NoGradGuard no_grad_;
};

// Its values are those of another tensor, on which its ops are seen.
bool is_wrapped(const at::TensorBase& tensor);
// It is no more than a layout on a storage, on the host or a GPU.
bool is_plain(const at::TensorBase& tensor);
// Of its storage, up to the end of its last element.
size_t bytes_reached(const c10::TensorImpl& tensor);
size_t bytes_reached(const WhynanOperand& layout, size_t item_size);
// A program may shrink a storage under its tensors, or free it as FSDP does.
bool has_memory(const c10::TensorImpl& tensor);
uint8_t dtype_of(const at::TensorBase& tensor);
uint8_t dtype_with_type(c10::ScalarType type);
c10::ScalarType type_with_dtype(uint8_t dtype);
// Such as "float32".
std::string python_name_of(c10::ScalarType type);
// The weight that a tensor is, or is a view of; or null.
const at::TensorBase* leaf_under(const at::TensorBase& tensor);

at::Tensor tensor_on(const c10::Storage& storage, c10::ScalarType type, c10::IntArrayRef sizes,
                     c10::IntArrayRef strides, int64_t offset);
at::Tensor flat_tensor(const c10::Storage& storage, c10::ScalarType type);

// See StorageTable.
void forget_unpinned_records();
void swap_records(const c10::Storage& storage, const c10::StorageImpl* other, const void* other_data);
// For a storage that no watched op has made.
void clear_record(const c10::Storage& storage);

// Held around the calls below.
std::mutex& storage_mutex();

// See StorageTable.
void pin(const at::TensorBase& tensor);

// False for a tensor that is not dense, or whose elements cannot be read. `is_new` if an op just made it.
bool describe(const at::TensorBase& tensor, bool is_new, WhynanOperand& operand);
// See WhynanOperandFlag.
uint8_t autograd_flags(const c10::TensorImpl& tensor);
// Makes the run `unchecked`, if the tensor has values of its own.
void count_unreadable(const at::TensorBase& tensor);

}  // namespace whynan::torch_adapter
