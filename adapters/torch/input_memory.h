#pragma once

#include <ATen/core/Tensor.h>

#include "whynan/record/c_api.h"

namespace whynan::torch_adapter {

// An op's inputs are described before it runs, and read after it. Meanwhile the op, or a hook that it calls,
// may resize one or replace its memory. This notes where each lay.
class InputMemory {
 public:
  enum Change : uint8_t { kNone, kReshaped, kGone };

  // The caller keeps the tensor alive.
  void note(size_t index, const WhynanOperand& operand, const at::TensorBase& tensor);
  // Gives each operand its old layout, where its values are now. One whose values are gone becomes empty.
  Change update(WhynanOperand* operands) const;

 private:
  struct Input {
    size_t operand;
    const c10::TensorImpl* tensor;
    const c10::StorageImpl* storage;
    size_t item_size;
    size_t layout;  // where it starts in `layouts_`
  };

  c10::SmallVector<Input, 6> inputs_;
  c10::SmallVector<int64_t, 48> layouts_;  // the sizes, and then any strides, of each in turn
};

}  // namespace whynan::torch_adapter
