#include "watched_call.h"

#include <ATen/SequenceNumber.h>
#include <c10/util/ScopeExit.h>
#if __has_include(<torch/csrc/autograd/node.h>)
#include <torch/csrc/autograd/node.h>
#else
#include <torch/csrc/autograd/function.h>
#endif

#include <atomic>
#include <deque>

#include "flat_map.h"
#include "rerun.h"
#include "tensors.h"

namespace whynan::torch_adapter {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

constexpr DispatchKeySet kBelowUs(DispatchKeySet::FULL_AFTER, kKey);
// Each of these calls the op again on plain tensors, and that call is the one to record.
constexpr DispatchKeySet kCallsAgain({DispatchKey::Python, DispatchKey::AutocastCPU,
                                      DispatchKey::AutocastCUDA, DispatchKey::FuncTorchBatched,
                                      DispatchKey::Batched, DispatchKey::FuncTorchGradWrapper,
                                      DispatchKey::Functionalize,
                                      DispatchKey::FuncTorchDynamicLayerBackMode});

std::atomic<bool> is_active = false;

struct ThreadState {
  FlatMap<const OpPlan*> plans;
  std::deque<OpPlan> owned_plans;
  uint64_t thread = at::RecordFunction::currentThreadId();
  uint64_t next_node = at::sequence_number::peek();
  bool inside_in_place_op = false;

  const OpPlan& plan_for(const c10::OperatorHandle& op) {
    const auto key = reinterpret_cast<uintptr_t>(&op.schema());
    if (const OpPlan** known = plans.find(key)) return **known;
    return *plans.insert(
        key, &owned_plans.emplace_back(ask_plan(op.schema().name(), op.schema().overload_name())));
  }
};

uint64_t node_number(uint64_t thread, uint64_t sequence) {
  return (thread << 40U) + (sequence & 0xFF'FFFF'FFFFU) + 1;
}

class WatchedCall {
 public:
  WatchedCall(const c10::OperatorHandle& op, const OpPlan& plan, const torch::jit::Stack& stack)
      : op_(op), arguments_{plan, {stack.end() - std::ssize(plan.roles), stack.end()}} {
    call_.op = plan.op;
    call_.stack = current_stack();
    if (const auto node = torch::autograd::get_current_node())
      call_.running_node = node_number(node->thread_id(), node->sequence_nr());
    gather_inputs();
  }

  void run(DispatchKeySet keys, torch::jit::Stack& stack, ThreadState& thread) {
    const uint64_t nodes_before = at::sequence_number::peek();
    call_.differentiable = takes_gradients_ && c10::GradMode::is_enabled();
    if (writes_) api->before(&call_);
    try {
      redispatch(keys, stack, thread);
    } catch (const c10::Error& error) {
      api->failed(&call_, error.what_without_backtrace());
      pin_arguments();
      throw;
    }
    const uint64_t nodes_after = at::sequence_number::peek();
    call_.differentiable = nodes_after != nodes_before;
    // Nodes that were made out of our sight, for views and custom functions, go to the op that follows them.
    call_.first_new_node = node_number(thread.thread, std::exchange(thread.next_node, nodes_after));
    call_.end_new_node = node_number(thread.thread, nodes_after);
    gather_outputs(stack);
    RerunContext context{op_, arguments_};
    call_.context = &context;
    call_.rerun = is_complete_ && arguments_.plan.can_rerun ? rerun_in_float64 : nullptr;
    if (!api->after(&call_)) return;
    pin_arguments();
    const std::lock_guard lock(storage_mutex());
    arguments_.for_each_output(op_, stack, pin);
  }

 private:
  using Operands = c10::SmallVector<WhynanOperand, 6>;

  bool add(Operands& operands, const at::Tensor& tensor, bool is_new) {
    if (describe(tensor, is_new, operands.emplace_back())) return true;
    operands.pop_back();
    return is_complete_ = false;
  }

  void pin_arguments() const {
    const std::lock_guard lock(storage_mutex());
    for (const c10::IValue& value : arguments_.values) for_each_tensor(value, pin);
  }

  void gather_outputs(const torch::jit::Stack& stack) {
    const std::lock_guard lock(storage_mutex());
    const auto add_output = [&](const at::Tensor& tensor, bool is_new) {
      if (!add(outputs_, tensor, is_new) || outputs_.back().storage != nullptr) return;
      outputs_.pop_back();
      is_complete_ = false;
    };
    arguments_.for_each_result(
        op_, stack, [&](const at::Tensor& tensor) { add_output(tensor, !arguments_.shares_input(tensor)); });
    arguments_.for_each_written(
        [&](const at::Tensor& tensor) { add_output(tensor, arguments_.plan.introduces); });
    call_.outputs = outputs_.data();
    call_.output_count = outputs_.size();
  }

  void gather_inputs() {
    const std::lock_guard lock(storage_mutex());
    for (size_t index = 0; index < arguments_.values.size(); ++index) {
      const c10::IValue& value = arguments_.values[index];
      const Role role = arguments_.role(index);
      if (role == kRead || role == kWritten) {
        for_each_tensor(value, [&](const at::Tensor& tensor) {
          if (add(inputs_, tensor, false) && role == kWritten) inputs_.back().flags |= kWhynanWritten;
        });
      } else if (is_scalar_operand(role, value)) {
        inputs_.push_back(
            {.scalar = value.isDouble() ? value.toDouble() : static_cast<double>(value.toInt())});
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

  void redispatch(DispatchKeySet keys, torch::jit::Stack& stack, ThreadState& thread) {
    if (!(writes_ && call_.differentiable)) {
      const c10::impl::ExcludeDispatchKeyGuard hide_inner_ops(kKey);
      return op_.redispatchBoxed(keys, &stack);
    }
    // Autograd clones what an in-place op will overwrite, and the clone's values need their origins.
    thread.inside_in_place_op = true;
    const auto leave = c10::make_scope_exit([&] { thread.inside_in_place_op = false; });
    op_.redispatchBoxed(keys, &stack);
  }

  const c10::OperatorHandle& op_;
  Arguments arguments_;
  Operands inputs_;
  Operands outputs_;
  WhynanCall call_{};
  bool writes_ = false;
  bool takes_gradients_ = false;
  bool is_complete_ = true;
};

}  // namespace

void set_active(bool active) { is_active = active; }

void watch_call(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  keys = keys & kBelowUs;
  if (!is_active || keys.has_any(kCallsAgain)) return op.redispatchBoxed(keys, stack);
  thread_local ThreadState thread;
  const OpPlan& plan = thread.plan_for(op);
  if (!plan.gap.empty()) api->unwatched(plan.gap.c_str(), false);
  if (plan.op == nullptr || (thread.inside_in_place_op && !plan.is_clone))
    return op.redispatchBoxed(keys, stack);
  WatchedCall(op, plan, *stack).run(keys, *stack, thread);
}

}  // namespace whynan::torch_adapter
