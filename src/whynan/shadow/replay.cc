#include "whynan/shadow/replay.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "whynan/base/thresholds.h"

namespace whynan::shadow {
namespace {

constexpr size_t kNoSlot = SIZE_MAX;

int64_t widened_input_bytes(const Node& node) {
  if (node.traits->is(op_flag::kCasts)) return 0;
  const bool is_coarse_op = std::ranges::all_of(
      node.inputs, [](const Value* input) { return is_coarse(input->dtype) || !is_followed(input->dtype); });
  return node.read_elements * info(is_coarse_op ? DType::kFloat32 : DType::kFloat64).size;
}

}  // namespace

Slice::Slice(std::span<Value* const> targets, Start start) {
  static std::atomic<uint64_t> slices = 0;
  const uint64_t visit = ++slices;
  const auto is_given = [&](const Value* value) {
    return value->tensor && (start == kFromCachedShadows || !value->node->operation);
  };
  for (std::vector<Value*> open(targets.begin(), targets.end()); !open.empty();) {
    Value* value = open.back();
    open.pop_back();
    value->slot = kNoSlot;
    if (is_given(value) || std::exchange(value->node->visit, visit) == visit) continue;
    steps_.push_back({value->node});
    open.insert(open.end(), value->node->inputs.begin(), value->node->inputs.end());
  }
  std::ranges::sort(steps_, {}, [](const Step& step) { return step.node->order; });

  const auto read = [&](Value* value, const Step* reader) {
    if (value->slot == kNoSlot) {
      value->slot = last_uses_.size();
      last_uses_.emplace_back();
      given_.emplace_back(value->slot, value->tensor);
    }
    last_uses_[value->slot] = reader;
    return value->slot;
  };
  for (Step& step : steps_) {
    step.first_input = input_slots_.size();
    for (Value* input : step.node->inputs) input_slots_.push_back(read(input, &step));
    step.first_output = last_uses_.size();
    for (Value& output : step.node->outputs) {
      output.slot = last_uses_.size();
      last_uses_.push_back(&step);
    }
  }
  for (Value* target : targets) target_slots_.push_back(read(target, nullptr));
  measure();
}

void Slice::measure() {
  std::vector<int64_t> bytes(slot_count());  // 0 for what is given
  int64_t live = 0;
  for (Step& step : steps_) {
    int64_t elements = step.node->read_elements;
    size_t slot = step.first_output;
    for (const Value& output : step.node->outputs) {
      live += bytes[slot++] = step.node->is_exact ? output.bytes() : output.wide_bytes();
      elements += output.elements;
    }
    step.live_bytes = live;
    peak_bytes_ = std::max(peak_bytes_, live);
    work_ += 1 + elements / threshold::kElementsPerShadowOp;
    const auto free_if_last = [&](size_t used) {
      if (last_uses_[used] == &step) live -= std::exchange(bytes[used], 0);
    };
    std::ranges::for_each(inputs_of(step), free_if_last);
    for (size_t output = step.first_output; output < slot; ++output) free_if_last(output);
  }
}

Replay::Replay(const Slice& slice, int64_t room) : slice_(slice), room_(room), tensors_(slice.slot_count()) {
  for (const auto& [slot, tensor] : slice.given_) tensors_[slot] = tensor;
}

bool Replay::run(const Slice::Step& step, Precision precision) {
  const Node& node = *step.node;
  inputs_.clear();
  for (const size_t slot : slice_.inputs_of(step)) inputs_.push_back(tensors_[slot]);
  const std::span outputs = std::span(tensors_).subspan(step.first_output, node.outputs.size());
  if (step.live_bytes + widened_input_bytes(node) > room_) precision = {.as = precision.as};
  const bool has_run =
      node.operation->run(inputs_, precision, outputs) ||
      (precision.type != Precision::kOwn && node.operation->run(inputs_, {.as = precision.as}, outputs));
  inputs_.clear();
  return has_run;
}

void Replay::finish(const Slice::Step& step) {
  const auto free_if_last = [&](size_t slot) {
    if (slice_.last_uses_[slot] == &step) tensors_[slot].reset();
  };
  std::ranges::for_each(slice_.inputs_of(step), free_if_last);
  for (size_t index = 0; index < step.node->outputs.size(); ++index) free_if_last(step.first_output + index);
}

}  // namespace whynan::shadow
