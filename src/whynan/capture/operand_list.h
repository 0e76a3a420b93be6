#pragma once

#include <vector>

#include "whynan/capture/recorder.h"

namespace whynan {

// An adapter's operands as lineage takes them. Reused from op to op, so that it stops allocating.
class OperandList {
 public:
  std::span<Operand> assign(std::span<const WhynanOperand> raw) {
    operands_.clear();
    size_t strides = 0;
    for (const WhynanOperand& operand : raw) strides += operand.strides != nullptr ? operand.rank : 0;
    strides_.clear();
    strides_.reserve(strides);  // views point into it
    for (const WhynanOperand& operand : raw) fill(operands_.emplace_back(), operand);
    return operands_;
  }

 private:
  void fill(Operand& operand, const WhynanOperand& raw) {
    if (raw.storage == nullptr) {
      operand.view = {&raw.scalar, DType::kFloat64};
      return;
    }
    const auto rank = static_cast<size_t>(raw.rank);
    operand.view = {raw.data, static_cast<DType>(raw.dtype), {raw.shape, rank}};
    const int64_t size = info(operand.view.dtype).size;
    if (raw.strides != nullptr) {
      for (size_t axis = 0; axis < rank; ++axis) strides_.push_back(raw.strides[axis] * size);
      operand.view.strides = std::span(strides_).last(rank);
    }
    operand.storage = static_cast<TrackedStorage*>(raw.storage);
    operand.offset = raw.offset * size;
    operand.storage_bytes = raw.storage_bytes;
    operand.differentiable = (raw.flags & kWhynanDifferentiable) != 0;
    operand.written = (raw.flags & kWhynanWritten) != 0;
    operand.unread = (raw.flags & kWhynanUnread) != 0;
  }

  std::vector<Operand> operands_;
  std::vector<int64_t> strides_;
};

}  // namespace whynan
