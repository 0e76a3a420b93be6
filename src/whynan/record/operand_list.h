#pragma once

#include <vector>

#include "whynan/record/recorder.h"

namespace whynan {

// An adapter's operands as lineage takes them. Reused from op to op, so that it stops allocating.
class OperandList {
 public:
  std::span<Operand> assign(std::span<const WhynanOperand> raw) {
    if (operands_.size() < raw.size()) operands_.resize(raw.size());
    const std::span operands(operands_.data(), raw.size());
    bool has_views = false;
    for (size_t index = 0; index < raw.size(); ++index) {
      fill(operands[index], raw[index]);
      has_views |= raw[index].strides != nullptr || raw[index].offset != 0;
    }
    if (has_views) count_in_bytes(raw);
    return operands;
  }

 private:
  // Leaves `health` alone: it is large, and only outputs have one, which the recorder fills.
  static void fill(Operand& operand, const WhynanOperand& raw) {
    operand.storage = static_cast<TrackedStorage*>(raw.storage);
    operand.differentiable = (raw.flags & kWhynanDifferentiable) != 0;
    operand.written = (raw.flags & kWhynanWritten) != 0;
    operand.unread = (raw.flags & kWhynanUnread) != 0;
    operand.may_keep = (raw.flags & kWhynanMayKeep) != 0;
    operand.read_earlier = (raw.flags & kWhynanReadEarlier) != 0;
    operand.lost = false;
    const auto rank = static_cast<size_t>(raw.rank);
    operand.view = raw.storage == nullptr
                       ? TensorView{&raw.scalar, DType::kFloat64}
                       : TensorView{raw.data, static_cast<DType>(raw.dtype), {raw.shape, rank}};
    if (raw.device != 0) {
      operand.view.device = Device::kCuda;
      operand.view.device_index = raw.device - 1;
    }
    operand.offset = 0;
    operand.storage_bytes = raw.storage_bytes;
  }

  // Offsets and strides, which most operands do not have.
  [[gnu::noinline]] void count_in_bytes(std::span<const WhynanOperand> raw) {
    size_t strides = 0;
    for (const WhynanOperand& operand : raw) strides += operand.strides != nullptr ? operand.rank : 0;
    strides_.clear();
    strides_.reserve(strides);  // views point into it
    for (size_t index = 0; index < raw.size(); ++index) {
      Operand& operand = operands_[index];
      const int64_t size = info(operand.view.dtype).size;
      operand.offset = raw[index].offset * size;
      if (raw[index].strides == nullptr) continue;
      const auto rank = static_cast<size_t>(raw[index].rank);
      for (size_t axis = 0; axis < rank; ++axis) strides_.push_back(raw[index].strides[axis] * size);
      operand.view.strides = std::span(strides_).last(rank);
    }
  }

  std::vector<Operand> operands_;
  std::vector<int64_t> strides_;
};

}  // namespace whynan
