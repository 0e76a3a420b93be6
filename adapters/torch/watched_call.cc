#include "watched_call.h"

#include <ATen/SequenceNumber.h>
#if __has_include(<torch/csrc/autograd/node.h>)
#include <torch/csrc/autograd/node.h>
#else
#include <torch/csrc/autograd/function.h>
#endif

#include "layouts.h"
#include "rerun.h"
#include "spelling.h"
#include "tensors.h"

namespace whynan::torch_adapter {
namespace {

uint64_t node_number(uint64_t thread, uint64_t sequence) {
  return (thread << 40U) + (sequence & 0xFF'FFFF'FFFFU) + 1;
}

void pin_item(const at::Tensor& tensor, uint32_t /*place*/) { pin(tensor); }

WhynanOperand scalar_operand(const c10::IValue& value, uint32_t lane = 0) {
  return {.scalar = value.isDouble() ? value.toDouble()
                    : value.isInt()  ? static_cast<double>(value.toInt())
                                     : 1,
          .lane = lane};
}

}  // namespace

uint64_t running_node() {
  if (is_reporting_due_call()) return earlier_place.running_node;
  const auto node = torch::autograd::get_current_node();
  return node ? node_number(node->thread_id(), node->sequence_nr()) : 0;
}

OpScope::OpScope(ThreadState& thread, bool is_differentiable_write)
    : thread_(thread), nodes_before_(at::sequence_number::peek()) {
  // Autograd clones what an in-place op will overwrite, and the clone's values need their origins.
  if (is_differentiable_write) {
    thread_.inside_in_place_op = true;
  } else {
    hide_inner_ops_.emplace(kKey);
  }
}

OpScope::~OpScope() {
  if (!hide_inner_ops_) thread_.inside_in_place_op = false;
}

CallFacts OpScope::close(uint32_t stack, uint64_t running_node) {
  const uint64_t nodes_after = at::sequence_number::peek();
  // This is autograd's clone. The node that was made just before it is that of the op in place.
  if (hide_inner_ops_ && thread_.inside_in_place_op) return {.stack = stack, .running_node = running_node};
  // Nodes that were made out of our sight, for views and custom functions, go to the op that follows them.
  return {stack, nodes_after != nodes_before_,
          node_number(thread_.thread, std::exchange(thread_.next_node, nodes_after)),
          node_number(thread_.thread, nodes_after), running_node};
}

WatchedCall::WatchedCall(const c10::OperatorHandle& op, const Arguments& arguments, ThreadState& thread)
    : op_(op), arguments_(arguments) {
  call_.op = arguments.plan.op;
  call_.stack = current_stack();
  call_.running_node = running_node();
  gather_inputs();
  call_.differentiable = takes_gradients_ && c10::GradMode::is_enabled();
  if (writes_) api->before(&call_);
  scope_.emplace(thread, writes_ && call_.differentiable);
}

WatchedCall::WatchedCall(const c10::OperatorHandle& op, const Arguments& arguments, const CallFacts& facts)
    : op_(op), arguments_(arguments), call_(facts.call_of(arguments.plan)) {
  gather_inputs();
  if (writes_) api->before(&call_);
}

void WatchedCall::fail() {
  find_inputs_again();
  api->failed(&call_);
  pin_arguments();
}

void WatchedCall::finish(Results results) {
  if (scope_) {
    const CallFacts facts = scope_->close(call_.stack, call_.running_node);
    call_.differentiable = facts.differentiable;
    call_.first_new_node = facts.first_new_node;
    call_.end_new_node = facts.end_new_node;
  }
  find_inputs_again();
  gather_outputs(results);
  RerunContext context{op_, arguments_};
  call_.context = &context;
  call_.choose_lane = [](void* of, size_t lane) { static_cast<RerunContext*>(of)->lane = lane; };
  call_.to_python = is_complete_ ? call_as_python : nullptr;
  call_.rerun = is_complete_ && arguments_.plan.can_rerun ? rerun_in_float64 : nullptr;
  holds_origins_ = api->after(&call_);
  if (!holds_origins_) return;
  pin_arguments();
  const std::lock_guard lock(storage_mutex());
  arguments_.for_each_result(op_, results, pin_item);
}

const at::Tensor* WatchedCall::add(Operands& operands, const at::Tensor& tensor, uint32_t place,
                                   bool is_new) {
  operands.resize_for_overwrite(operands.size() + 1);
  WhynanOperand& operand = operands.back();
  const at::Tensor* dense = &tensor;
  if (!describe(tensor, is_new, operand)) {
    is_complete_ = false;
    dense = describe_stored_values(tensor, &operands == &inputs_, is_new, operand);
  }
  if (dense == nullptr) {
    operands.pop_back();
  } else if (arguments_.plan.has_lanes) {
    operand.lane = place;
  }
  return dense;
}

const at::Tensor* WatchedCall::describe_stored_values(const at::Tensor& tensor, bool is_input, bool is_new,
                                                      WhynanOperand& operand) {
  at::Tensor values = stored_values(tensor, is_new);
  if (!values.defined()) return count_unreadable(tensor), nullptr;
  if (is_input) {
    c10::SmallVector<at::Tensor, 4> inputs;
    int64_t rank = 0;
    arguments_.for_each_input([&](const at::Tensor& input, uint32_t) {
      inputs.push_back(input);
      rank = std::max(rank, input.dim());
    });
    // The values of a sparse output may have one axis more than the output itself.
    if (!keeps_order_of_values(inputs)) values = with_rank(values, rank + 2);
  }
  const auto shares_values = [&](const at::Tensor& other) { return other.is_alias_of(values); };
  is_new = is_new && !arguments_.shares_input(values) && std::ranges::none_of(stored_values_, shares_values);
  const at::Tensor& kept = stored_values_.emplace_front(values);
  if (!describe(kept, is_new, operand)) return nullptr;
  operand.flags = autograd_flags(*tensor.unsafeGetTensorImpl());
  if ((operand.flags & kWhynanWeight) != 0) pin(kept);
  return &kept;
}

void WatchedCall::pin_arguments() const {
  const std::lock_guard lock(storage_mutex());
  for (const c10::IValue& value : arguments_.values) for_each_tensor(value, pin_item);
  for (const at::Tensor& values : stored_values_) pin(values);
}

[[gnu::flatten]] void WatchedCall::gather_outputs(Results results) {
  const std::lock_guard lock(storage_mutex());
  const auto add_output = [&](const at::Tensor& tensor, uint32_t place, bool is_new) {
    if (add(outputs_, tensor, place, is_new) == nullptr || outputs_.back().storage != nullptr) return;
    outputs_.pop_back();
    is_complete_ = false;
  };
  arguments_.for_each_result(op_, results, [&](const at::Tensor& tensor, uint32_t place) {
    add_output(tensor, place, arguments_.plan.has_lanes || !arguments_.shares_input(tensor));
  });
  arguments_.for_each_written([&](const at::Tensor& tensor, uint32_t place) {
    add_output(tensor, place, arguments_.plan.introduces);
  });
  call_.outputs = outputs_.data();
  call_.output_count = outputs_.size();
}

[[gnu::flatten]] void WatchedCall::gather_inputs() {
  const std::lock_guard lock(storage_mutex());
  for (size_t index = 0; index < arguments_.values.size(); ++index) {
    const c10::IValue& value = arguments_.values[index];
    const Role role = arguments_.role(index);
    if (role == kRead || role == kWritten) {
      for_each_tensor(value, [&](const at::Tensor& tensor, uint32_t place) {
        const at::Tensor* dense = add(inputs_, tensor, place, false);
        if (dense == nullptr) return;
        inputs_.back().flags |= arguments_.flags(index) | (role == kWritten ? kWhynanWritten : 0);
        if (inputs_.back().storage != nullptr) memory_.note(inputs_.size() - 1, inputs_.back(), *dense);
      });
    } else if (is_scalar_operand(role, value)) {
      inputs_.push_back(scalar_operand(value));
    } else if (role == kScalars) {
      uint32_t lane = 0;
      for (const c10::IValue& item : value.toListRef()) inputs_.push_back(scalar_operand(item, ++lane));
    } else if (WhynanOperand out; role == kOut && !inputs_.empty() && value.isTensor() &&
                                  describe(value.toTensor(), false, out)) {
      for (WhynanOperand& input : inputs_) input.flags |= input.storage == out.storage ? kWhynanWritten : 0;
    }
  }
  for (const WhynanOperand& input : inputs_) {
    writes_ = writes_ || (input.flags & kWhynanWritten) != 0;
    takes_gradients_ = takes_gradients_ || (input.flags & kWhynanDifferentiable) != 0;
  }
  call_.inputs = inputs_.data();
  call_.input_count = inputs_.size();
}

void WatchedCall::find_inputs_again() {
  const InputMemory::Change change = memory_.update(inputs_.data());
  if (change != InputMemory::kNone) is_complete_ = false;
  if (change == InputMemory::kGone) api->unwatched("inputs that lost their memory while their op ran", false);
}

}  // namespace whynan::torch_adapter
