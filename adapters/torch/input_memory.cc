#include "input_memory.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "tensors.h"

namespace whynan::torch_adapter {

void InputMemory::note(size_t index, const WhynanOperand& operand, const at::TensorBase& tensor) {
  const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  inputs_.push_back({index, impl, impl->unsafe_storage().unsafeGetStorageImpl(), impl->dtype().itemsize(),
                     layouts_.size()});
  for (int32_t axis = 0; axis < operand.rank; ++axis) layouts_.push_back(operand.shape[axis]);
  if (operand.strides == nullptr) return;
  for (int32_t axis = 0; axis < operand.rank; ++axis) layouts_.push_back(operand.strides[axis]);
}

[[gnu::flatten]] InputMemory::Change InputMemory::update(WhynanOperand* operands) const {
  static constexpr int64_t kNoElements = 0;
  Change change = kNone;
  for (const Input& input : inputs_) {
    WhynanOperand& operand = operands[input.operand];
    if (operand.shape == &kNoElements) continue;
    operand.shape = layouts_.data() + input.layout;
    if (operand.strides != nullptr) operand.strides = operand.shape + operand.rank;
    const c10::StorageImpl* storage = input.tensor->unsafe_storage().unsafeGetStorageImpl();
    const auto has_shrunk_under_it = [&] {
      const size_t bytes = storage->nbytes();
      return std::cmp_less(bytes, operand.storage_bytes) && bytes < bytes_reached(operand, input.item_size);
    };
    if (storage != input.storage || has_shrunk_under_it()) {
      operand.shape = &kNoElements;
      operand.strides = nullptr;
      operand.rank = 1;
      change = kGone;
      continue;
    }
    // A storage that grows moves, with its values.
    if (operand.data != nullptr)
      operand.data = static_cast<const char*>(storage->data()) + operand.offset * input.item_size;
    // With a predicate, since memcmp costs more than a few axes do.
    const c10::IntArrayRef sizes = input.tensor->sizes();
    if (!std::equal(sizes.begin(), sizes.end(), operand.shape, operand.shape + operand.rank, std::equal_to()))
      change = std::max(change, kReshaped);
  }
  return change;
}

}  // namespace whynan::torch_adapter
