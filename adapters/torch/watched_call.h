#pragma once

#include <ATen/SequenceNumber.h>

#include <atomic>
#include <forward_list>

#include "arguments.h"
#include "input_memory.h"
#include "whynan/record/c_api.h"

namespace whynan::torch_adapter {

// A key that torch leaves to plug-ins. It is above autograd, so a call sees which nodes its op makes.
inline constexpr c10::DispatchKey kKey = c10::DispatchKey::DeferredInit;

// A library may remove its ops. A handle of one then dangles, and its address may go to another op.
inline std::atomic<uint32_t> removed_ops = 0;

struct ThreadState {
  uint64_t thread = at::RecordFunction::currentThreadId();
  uint64_t next_node = at::sequence_number::peek();
  bool inside_in_place_op = false;
  bool is_only_shadowed = false;  // its ops are for the shadow, and not for the recorder
};

// See WhynanCall.
uint64_t running_node();

// Where a call stands in the program. See WhynanCall.
struct CallFacts {
  uint32_t stack = 0;
  bool differentiable = false;
  uint64_t first_new_node = 0;
  uint64_t end_new_node = 0;
  uint64_t running_node = 0;

  [[nodiscard]] WhynanCall call_of(const OpPlan& plan) const {
    return {.op = plan.op,
            .stack = stack,
            .first_new_node = first_new_node,
            .end_new_node = end_new_node,
            .running_node = running_node,
            .differentiable = differentiable};
  }
};

// Lasts while an op runs. It hides the ops that this one is made of, and counts the nodes that it makes.
class OpScope {
 public:
  OpScope(ThreadState& thread, bool is_differentiable_write);
  OpScope(const OpScope&) = delete;
  OpScope& operator=(const OpScope&) = delete;
  ~OpScope();

  CallFacts close(uint32_t stack, uint64_t running_node);

 private:
  ThreadState& thread_;
  uint64_t nodes_before_;
  std::optional<c10::impl::ExcludeDispatchKeyGuard> hide_inner_ops_;
};

// Tells the recorder of one call. The op runs between the constructor and `finish` or `fail`.
class WatchedCall {
 public:
  WatchedCall(const c10::OperatorHandle& op, const Arguments& arguments, ThreadState& thread);
  // For an op that is run again.
  WatchedCall(const c10::OperatorHandle& op, const Arguments& arguments, const CallFacts& facts);
  WatchedCall(const WatchedCall&) = delete;
  WatchedCall& operator=(const WatchedCall&) = delete;

  void finish(Results results);
  void fail();

  // Once it has finished.
  [[nodiscard]] bool is_differentiable() const { return call_.differentiable; }
  [[nodiscard]] CallFacts facts() const {
    return {call_.stack, call_.differentiable, call_.first_new_node, call_.end_new_node, call_.running_node};
  }
  [[nodiscard]] bool holds_origins() const { return holds_origins_; }

 private:
  using Operands = c10::SmallVector<WhynanOperand, 6>;

  // Gives the dense tensor that it has added, or null.
  const at::Tensor* add(Operands& operands, const at::Tensor& tensor, uint32_t place, bool is_new);
  [[gnu::cold, gnu::noinline]] const at::Tensor* describe_stored_values(const at::Tensor& tensor,
                                                                        bool is_input, bool is_new,
                                                                        WhynanOperand& operand);
  void gather_inputs();
  void find_inputs_again();
  void gather_outputs(Results results);
  void pin_arguments() const;

  const c10::OperatorHandle& op_;
  const Arguments& arguments_;
  std::optional<OpScope> scope_;
  Operands inputs_;
  InputMemory memory_;
  Operands outputs_;
  std::forward_list<at::Tensor> stored_values_;  // of the operands that are not dense
  WhynanCall call_{};
  bool writes_ = false;
  bool takes_gradients_ = false;
  bool is_complete_ = true;
  bool holds_origins_ = false;
};

}  // namespace whynan::torch_adapter
