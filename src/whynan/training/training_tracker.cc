// Steps by an optimizer object, and by updates that are written by hand.

#include "whynan/training/training_tracker.h"

#include <utility>

namespace whynan {
namespace {

TrainingStorage& training_storage(const Operand& operand) {
  return static_cast<TrainingStorage&>(*operand.storage);
}

}  // namespace

void TrainingTracker::finish() {
  if (last_round_counts_ && round_number_ >= optimizer_rounds_) count_round();
  // No op will read the last new parameters.
  if (rebinds_ && has_new_values_) parameter_written();
  forward_began();
}

void TrainingTracker::optimizer_made() {
  has_optimizer_ = trains_ = true;
  // What looked like an update by hand was that optimizer's work.
  updating_ = false;
}

void TrainingTracker::optimizer_freed(uint64_t id) {
  if (id == counted_optimizer_) counted_optimizer_ = 0;
}

void TrainingTracker::optimizer_stepped(const Optimizer& optimizer, bool in_graph) {
  optimizer_made();
  if (counted_optimizer_ == 0) {
    counted_optimizer_ = optimizer.id;
    optimizer_rounds_ = optimizer.rounds;
    round_number_ = 1;
  }
  if (optimizer.id != counted_optimizer_ || round_number_++ < optimizer_rounds_) return;
  round_number_ = 1;
  ++due_steps_;
  if (!in_graph) count_due_steps();
}

void TrainingTracker::count_due_steps() { step_ += std::exchange(due_steps_, 0); }

void TrainingTracker::graph_ended() {
  count_due_steps();
  forward_began();
}

void TrainingTracker::scaler_found(double scale) { on_loss_scale_({step_, scale, false}); }

void TrainingTracker::scaler_skipped(int64_t step, double scale) {
  has_scaler_ = true;
  on_loss_scale_({step, scale, true});
}

void TrainingTracker::scaler_skipped_optimizer(double scale, bool in_graph) {
  optimizer_made();
  scaler_skipped(step_, scale);
  ++due_steps_;
  if (!in_graph) count_due_steps();
}

void TrainingTracker::forward_began() {
  if (!std::exchange(updating_, false)) return;
  ++step_;
  if (gradient_ == kInUse) gradient_ = kApplied;
}

void TrainingTracker::gradient_taken() {
  trains_ = true;
  gradient_ = kFresh;
  has_new_values_ = false;
}

void TrainingTracker::begin_update() {
  trains_ = true;
  updating_ = !has_optimizer_;
  if (gradient_ == kFresh) gradient_ = kInUse;
}

void TrainingTracker::parameter_written(int64_t node) {
  if (gradient_ == kNone || gradient_ == kApplied) return;
  // A loop in a graph has come round, though its forward pass went unreported.
  if (updating_ && node != 0 && node == first_node_) ++step_;
  if (!updating_) first_node_ = node;
  begin_update();
}

void TrainingTracker::variable_updated(int64_t variable) {
  if (!first_variable_) first_variable_ = variable;
  if (variable == first_variable_) begin_update();
}

void TrainingTracker::parameter_read(TrainingStorage& storage) {
  // w = (w - rate * gradient).detach().requires_grad_()
  if (!storage.weight && (storage.from_gradient || storage.follows_gradient)) {
    storage.from_gradient = storage.follows_gradient = false;
    rebinds_ = true;
    parameter_written();
  }
  storage.weight = true;
}

void TrainingTracker::op_ran(const OpCall& call, bool is_differentiable) {
  const Phase phase = call.moment.phase;
  if (phase == Phase::kBackward) gradient_taken();
  if (phase == Phase::kForward && is_differentiable) forward_began();
  // Outside no_grad, the arithmetic of an update looks like a forward pass, and only its inputs tell.
  const Operand* gradient = nullptr;
  if (trains_ && !has_optimizer_ && phase != Phase::kBackward && !call.op.is(op_flag::kContracts)) {
    bool reads_parameter = false;
    for (const Operand& input : call.inputs) {
      if (input.storage == nullptr) continue;
      const TrainingStorage& storage = training_storage(input);
      if (storage.from_gradient || storage.follows_gradient) gradient = &input;
      reads_parameter |= storage.weight;
    }
    has_new_values_ |= gradient != nullptr && reads_parameter;
  }
  uint64_t idle_sources = 0;
  // Of unknown code, nobody knows which results come from which inputs.
  for (const Operand& input : call.op.is_opaque ? std::span<Operand>() : call.inputs) {
    if (input.storage != nullptr && !input.unread) idle_sources |= training_storage(input).idle_sources;
  }
  for (const Operand& output : call.outputs) {
    TrainingStorage& storage = training_storage(output);
    storage.idle_sources = phase == Phase::kForward && !call.op.is(op_flag::kTemplate) ? idle_sources : 0;
    const bool follows = gradient != nullptr && gradient->elements() == output.elements();
    // A call that was reported after it ran has only read most of its tensors.
    const auto may_be_read = [&](const Operand& input) {
      return input.read_earlier && input.storage == output.storage;
    };
    if (std::ranges::none_of(call.inputs, may_be_read)) {
      storage.from_gradient = phase != Phase::kForward && !storage.weight && trains_;
      storage.follows_gradient = follows && !storage.weight;
    }
    if (storage.weight && (phase == Phase::kOptimizer || follows)) parameter_written();
  }
}

}  // namespace whynan
