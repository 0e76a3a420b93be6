#pragma once

#include "whynan/shadow/graph.h"

namespace whynan::shadow {

// The nodes that some values depend on, in the order in which they ran. Each value in it has a slot.
class Slice {
 public:
  struct Step {
    Node* node = nullptr;
    size_t first_input = 0;   // in `input_slots_`
    size_t first_output = 0;  // a slot
    int64_t live_bytes = 0;   // of the wide values that exist once it has run
  };

  enum Start : uint8_t { kFromLeaves, kFromCachedShadows };
  Slice(std::span<Value* const> targets, Start start);

  [[nodiscard]] std::span<const Step> steps() const { return steps_; }
  [[nodiscard]] std::span<const size_t> inputs_of(const Step& step) const {
    return std::span(input_slots_).subspan(step.first_input, step.node->inputs.size());
  }
  [[nodiscard]] size_t slot_count() const { return last_uses_.size(); }
  [[nodiscard]] size_t target_slot(size_t index) const { return target_slots_[index]; }
  [[nodiscard]] int64_t peak_bytes() const { return peak_bytes_; }
  // Of one replay. See threshold::kElementsPerShadowOp.
  [[nodiscard]] int64_t work() const { return work_; }

 private:
  friend class Replay;
  void measure();

  std::vector<Step> steps_;
  std::vector<size_t> input_slots_;
  std::vector<size_t> target_slots_;
  std::vector<const Step*> last_uses_;  // by slot; null for a target
  std::vector<std::pair<size_t, TensorPtr>> given_;
  int64_t peak_bytes_ = 0;
  int64_t work_ = 0;
};

// One run of a slice. The caller takes it through the steps in order, and picks a precision for each.
class Replay {
 public:
  // An op runs in its own types where widening its inputs would need more than `room` bytes in all.
  Replay(const Slice& slice, int64_t room);

  // If the op cannot run in that precision, it runs in its own. False if that fails too.
  bool run(const Slice::Step& step, Precision precision);
  // Frees what no later step reads.
  void finish(const Slice::Step& step);
  [[nodiscard]] const TensorPtr& at(size_t slot) const { return tensors_[slot]; }

 private:
  const Slice& slice_;
  int64_t room_;
  std::vector<TensorPtr> tensors_;
  std::vector<TensorPtr> inputs_;
};

// For the true value of a node.
inline Precision widened(const Node& node, Precision::Type type) {
  return {node.is_exact || node.is_deliberate ? Precision::kOwn : type};
}

}  // namespace whynan::shadow
