#include "input_memory.h"

#include "tensors.h"

namespace whynan::torch_adapter {

void InputMemory::note(size_t operand, const at::TensorBase& tensor) {
  const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  inputs_.push_back({operand, impl, impl->unsafe_storage().unsafeGetStorageImpl(), bytes_reached(*impl),
                     static_cast<int64_t>(impl->itemsize())});
  for (const int64_t size : impl->sizes()) layouts_.push_back(size);
  for (const int64_t stride : impl->strides()) layouts_.push_back(stride);
}

InputMemory::Change InputMemory::update(WhynanOperand* operands) const {
  static constexpr int64_t kNoElements = 0;
  Change change = kNone;
  const int64_t* layout = layouts_.data();
  for (const Input& input : inputs_) {
    WhynanOperand& operand = operands[input.operand];
    const c10::IntArrayRef sizes(layout, operand.rank);
    layout += 2 * sizes.size();
    const c10::Storage& storage = input.tensor->unsafe_storage();
    if (storage.unsafeGetStorageImpl() != input.storage || storage.nbytes() < input.bytes) {
      operand.shape = &kNoElements;
      operand.strides = nullptr;
      operand.rank = 1;
      change = kGone;
      continue;
    }
    operand.shape = sizes.data();
    if (operand.strides != nullptr) operand.strides = sizes.data() + sizes.size();
    // A storage that grows moves, with its values.
    if (input.bytes > 0)
      operand.data = static_cast<const char*>(storage.data()) + operand.offset * input.item_size;
    if (!sizes.equals(input.tensor->sizes())) change = std::max(change, kReshaped);
  }
  return change;
}

}  // namespace whynan::torch_adapter
