#include "layouts.h"

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>

#include <unordered_map>

#include "tensors.h"

// Their header needs oneDNN's. Weak, since torch may be built without that.
namespace at::native {
[[gnu::weak]] TORCH_API int64_t data_ptr_from_mkldnn(const Tensor& tensor);
[[gnu::weak]] TORCH_API int64_t nbytes_from_mkldnn(const Tensor& tensor);
}  // namespace at::native

namespace whynan::torch_adapter {
namespace {

// An mkldnn tensor has no storage, and records are kept by storage. So each block of its memory is lent one.
class MkldnnStorages {
 public:
  c10::Storage storage_of(const at::Tensor& tensor, bool is_new) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    void* data = reinterpret_cast<void*>(at::native::data_ptr_from_mkldnn(tensor));
    const auto bytes = static_cast<size_t>(at::native::nbytes_from_mkldnn(tensor));
    if (blocks_.size() >= drop_at_) {
      std::erase_if(blocks_, [](const auto& block) { return block.second.last_user.expired(); });
      drop_at_ = 2 * blocks_.size() + kLeastBlocksKept;
    }
    const auto known = blocks_.find(data);
    const c10::Storage storage =
        !is_new && known != blocks_.end() && known->second.storage.nbytes() == bytes
            ? known->second.storage
            : c10::Storage(c10::Storage::use_byte_size_t(), bytes, at::DataPtr(data, at::kCPU));
    blocks_.insert_or_assign(data, Block{storage, WeakTensor(tensor.getIntrusivePtr())});
    return storage;
  }

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  struct Block {
    c10::Storage storage;
    WeakTensor last_user;
  };
  static constexpr size_t kLeastBlocksKept = 1024;

  std::unordered_map<void*, Block> blocks_;
  size_t drop_at_ = kLeastBlocksKept;
};

at::Tensor alias_of_values(const at::Tensor& values) {
  if (!is_plain(values)) return {};
  return tensor_on(values.storage(), values.scalar_type(), values.sizes(), values.strides(),
                   values.storage_offset());
}

}  // namespace

at::Tensor stored_values(const at::TensorBase& tensor, bool is_new) {
  if (is_wrapped(tensor) || !(tensor.is_cpu() || tensor.is_cuda())) return {};
  const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  if (tensor.is_sparse()) return alias_of_values(static_cast<const at::SparseTensorImpl*>(impl)->values());
  if (impl->is_sparse_compressed())
    return alias_of_values(static_cast<const at::SparseCsrTensorImpl*>(impl)->values());
  if (tensor.is_mkldnn() && at::native::data_ptr_from_mkldnn != nullptr &&
      at::native::nbytes_from_mkldnn != nullptr) {
    static auto& storages = *new MkldnnStorages;  // never destroyed: other threads may run ops at exit
    return flat_tensor(storages.storage_of(at::Tensor(tensor), is_new), tensor.scalar_type());
  }
  if (!impl->has_storage()) return {};
  if (dtype_of(tensor) == 0) return flat_tensor(impl->unsafe_storage(), at::kByte);
  return tensor.is_nested() ? flat_tensor(impl->unsafe_storage(), tensor.scalar_type()) : at::Tensor();
}

bool keeps_order_of_values(c10::ArrayRef<at::Tensor> inputs) {
  size_t arrays = 0;
  size_t packed = 0;
  for (const at::Tensor& input : inputs) {
    // An op may sort it, and add up its repeated entries.
    if (input.is_sparse() && !static_cast<at::SparseTensorImpl*>(input.unsafeGetTensorImpl())->coalesced())
      return false;
    if (input.is_nested() && !input.is_contiguous()) return false;
    arrays += input.dim() > 0 ? 1 : 0;
    packed += input.is_nested() ? 1 : 0;
  }
  return arrays <= 1 || arrays == packed;
}

at::Tensor with_rank(const at::Tensor& values, int64_t rank) {
  c10::SmallVector<int64_t> sizes(std::max<int64_t>(rank - values.dim(), 0), 1);
  c10::SmallVector<int64_t> strides(sizes.size(), 1);
  sizes.append(values.sizes().begin(), values.sizes().end());
  strides.append(values.strides().begin(), values.strides().end());
  return tensor_on(values.storage(), values.scalar_type(), sizes, strides, values.storage_offset());
}

}  // namespace whynan::torch_adapter
