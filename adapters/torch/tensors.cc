#include "tensors.h"

#include <pthread.h>
#include <torch/csrc/autograd/variable.h>

#include <array>
#include <mutex>

#include "storage_table.h"

namespace whynan::torch_adapter {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

constexpr DispatchKeySet kOnHost(DispatchKey::CPU);
constexpr DispatchKeySet kOnGpu(DispatchKey::CUDA);
constexpr DispatchKeySet kWrapped({DispatchKey::Python, DispatchKey::FuncTorchBatched, DispatchKey::Batched,
                                   DispatchKey::FuncTorchGradWrapper, DispatchKey::Functionalize});
constexpr DispatchKeySet kLazy({DispatchKey::Conjugate, DispatchKey::Negative, DispatchKey::ZeroTensor});

StorageTable* storages = nullptr;  // never destroyed: other threads may run ops while the process exits
std::array<uint8_t, static_cast<size_t>(c10::ScalarType::NumOptions)> dtypes{};

// Read from the fields, since TensorBase::is_leaf may rebuild a view's node.
bool is_leaf(const c10::TensorImpl& tensor) {
  const auto& meta = static_cast<const torch::autograd::AutogradMeta&>(*tensor.autograd_meta());
  return meta.requires_grad_ && !meta.grad_fn_;
}

void describe_layout(const c10::TensorImpl& tensor, WhynanOperand& operand) {
  const c10::IntArrayRef sizes = tensor.sizes();
  operand.shape = sizes.data();
  operand.rank = static_cast<int32_t>(sizes.size());
  operand.strides = tensor.is_contiguous() ? nullptr : tensor.strides().data();
  operand.offset = tensor.storage_offset();
}

}  // namespace

std::string python_name_of(c10::ScalarType type) {
  // By name, since each version of torch has more types than the last.
  const std::string_view name = c10::toString(type);
  const std::initializer_list<std::pair<std::string_view, const char*>> renamed = {
      {"Double", "float64"},
      {"Float", "float32"},
      {"Half", "float16"},
      {"Char", "int8"},
      {"Short", "int16"},
      {"Int", "int32"},
      {"Long", "int64"},
      {"Byte", "uint8"},
      {"ComplexHalf", "complex32"},
      {"ComplexFloat", "complex64"},
      {"ComplexDouble", "complex128"}};
  for (const auto& [own, python] : renamed) {
    if (name == own) return python;
  }
  std::string lowered(name);
  for (char& letter : lowered)
    letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  return lowered;
}

void prepare_tensors() {
  for (size_t type = 0; type < dtypes.size(); ++type)
    dtypes[type] = api->dtype_named(python_name_of(static_cast<c10::ScalarType>(type)).c_str());
  host_device = api->host_device();
  storages = new StorageTable;
  const auto unlock = [] { storages->mutex.unlock(); };
  pthread_atfork([] { storages->mutex.lock(); }, unlock, unlock);
}

bool is_wrapped(const at::TensorBase& tensor) { return tensor.key_set().has_any(kWrapped); }

bool is_plain(const at::TensorBase& tensor) {
  const DispatchKeySet keys = tensor.key_set();
  return (keys.has_all(kOnHost) || keys.has_all(kOnGpu)) && !keys.has_any(kWrapped) && !keys.has_any(kLazy) &&
         tensor.has_storage() && !tensor.is_nested();
}

size_t bytes_reached(const WhynanOperand& layout, size_t item_size) {
  int64_t reach = 1;
  for (int32_t axis = 0; axis < layout.rank; ++axis) {
    const int64_t size = layout.shape[axis];
    if (size == 0) return 0;
    reach = layout.strides == nullptr ? reach * size : reach + (size - 1) * layout.strides[axis];
  }
  return (layout.offset + reach) * item_size;
}

size_t bytes_reached(const c10::TensorImpl& tensor) {
  WhynanOperand layout{};
  describe_layout(tensor, layout);
  return bytes_reached(layout, tensor.itemsize());
}

bool has_memory(const c10::TensorImpl& tensor) {
  const c10::Storage& storage = tensor.unsafe_storage();
  return bytes_reached(tensor) <= (storage.data() != nullptr ? storage.nbytes() : 0);
}

uint8_t dtype_of(const at::TensorBase& tensor) { return dtypes[static_cast<size_t>(tensor.scalar_type())]; }

uint8_t dtype_with_type(c10::ScalarType type) { return dtypes[static_cast<size_t>(type)]; }

c10::ScalarType type_with_dtype(uint8_t dtype) {
  return static_cast<c10::ScalarType>(std::ranges::find(dtypes, dtype) - dtypes.begin());
}

const at::TensorBase* leaf_under(const at::TensorBase& tensor) {
  const auto is_weight = [](const at::TensorBase& one) {
    return one.unsafeGetTensorImpl()->autograd_meta() != nullptr && is_leaf(*one.unsafeGetTensorImpl());
  };
  if (is_weight(tensor)) return &tensor;
  if (tensor.unsafeGetTensorImpl()->autograd_meta() == nullptr || !tensor.is_view()) return nullptr;
  return is_weight(tensor._base()) ? &tensor._base() : nullptr;
}

at::Tensor tensor_on(const c10::Storage& storage, c10::ScalarType type, c10::IntArrayRef sizes,
                     c10::IntArrayRef strides, int64_t offset) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(storage), storage.device().is_cpu() ? kOnHost : kOnGpu, c10::scalarTypeToTypeMeta(type));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

at::Tensor flat_tensor(const c10::Storage& storage, c10::ScalarType type) {
  return tensor_on(storage, type, {static_cast<int64_t>(storage.nbytes() / c10::elementSize(type))}, {1}, 0);
}

void forget_unpinned_records() { storages->forget_unpinned(); }

void swap_records(const c10::Storage& storage, const c10::StorageImpl* other, const void* other_data) {
  const std::lock_guard lock(storages->mutex);
  storages->swap_records(storage, other, other_data);
}

void clear_record(const c10::Storage& storage) {
  const std::lock_guard lock(storages->mutex);
  storages->record_of(storage, true);
}

std::mutex& storage_mutex() { return storages->mutex; }

void* pinned_storage_of(const c10::TensorImpl& tensor) {
  const std::lock_guard lock(storages->mutex);
  void* record = storages->record_of(tensor.unsafe_storage(), false);
  storages->pin(tensor.unsafe_storage());
  return record;
}

void pin(const at::TensorBase& tensor) { storages->pin(tensor.unsafeGetTensorImpl()->unsafe_storage()); }

uint8_t autograd_flags(const c10::TensorImpl& tensor) {
  if (tensor.autograd_meta() == nullptr || !tensor.requires_grad()) return 0;
  return kWhynanDifferentiable | (is_leaf(tensor) ? kWhynanWeight : 0);
}

void count_unreadable(const at::TensorBase& tensor) {
  // The ops on what a tensor wraps are seen. A meta tensor has no values, nor has one whose memory is freed.
  if (is_wrapped(tensor) || tensor.is_meta() || is_plain(tensor)) return;
  if (!tensor.is_cpu() && !tensor.is_cuda())
    return api->unwatched(("tensors on " + c10::DeviceTypeName(tensor.device().type(), true)).c_str(), true);
  api->unwatched("tensors of a layout that whynan cannot read; convert them with to_dense()", true);
}

// Flattened, since each of torch's accessors would cost more to call than to run.
[[gnu::flatten, gnu::noinline]] bool describe(const at::TensorBase& tensor, bool is_new,
                                              WhynanOperand& operand) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const DispatchKeySet keys = impl.key_set();
  operand = {};
  // Neither has a storage worth a record: one is a Python number, the other all zeros with no memory.
  if (impl._is_zerotensor()) return true;
  if (impl.is_wrapped_number() && !tensor.is_complex()) {
    const void* number = impl.data();
    operand.scalar = tensor.scalar_type() == at::kDouble ? *static_cast<const double*>(number)
                     : tensor.scalar_type() == at::kLong
                         ? static_cast<double>(*static_cast<const int64_t*>(number))
                         : 1;
    return true;
  }
  if (keys.has_any(kWrapped)) return false;  // the ops on what it wraps are seen
  operand.dtype = dtype_of(tensor);
  const bool is_on_host = keys.has_all(kOnHost);
  const bool is_dense =
      (is_on_host || keys.has_all(kOnGpu)) && operand.dtype != 0 && impl.has_storage() && !tensor.is_nested();
  const c10::StorageImpl* storage = is_dense ? impl.unsafe_storage().unsafeGetStorageImpl() : nullptr;
  if (storage == nullptr) return false;
  describe_layout(impl, operand);
  const auto* memory = static_cast<const char*>(storage->data());
  const size_t item_size = impl.itemsize();
  const size_t storage_bytes = storage->nbytes();
  const size_t bytes = bytes_reached(operand, item_size);
  if (bytes > (memory != nullptr ? storage_bytes : 0)) return false;  // see has_memory
  operand.storage = storages->record_of(impl.unsafe_storage(), is_new);
  operand.device = is_on_host ? host_device : static_cast<uint8_t>(1 + storage->device().index());
  operand.data = bytes > 0 ? memory + operand.offset * item_size : nullptr;
  operand.storage_bytes = static_cast<int64_t>(storage_bytes);
  operand.flags = autograd_flags(impl);
  // Memory that is lent, as by NumPy, often comes back at the same address, and no op is seen to make it.
  if (!storage->resizable() || (operand.flags & kWhynanWeight) != 0) pin(tensor);
  return operand.storage != nullptr;
}

}  // namespace whynan::torch_adapter
