#pragma once

#include <ATen/SequenceNumber.h>

#include "arguments.h"
#include "whynan/capture/c_api.h"

namespace whynan::torch_adapter {

// A key that torch leaves to plug-ins. It is above autograd, so a call sees which nodes its op makes.
inline constexpr c10::DispatchKey kKey = c10::DispatchKey::DeferredInit;

struct ThreadState {
  uint64_t thread = at::RecordFunction::currentThreadId();
  uint64_t next_node = at::sequence_number::peek();
  bool inside_in_place_op = false;
};

// See WhynanCall.
uint64_t running_node();

// Tells the recorder of one call. The op runs between the constructor and `finish` or `fail`.
class WatchedCall {
 public:
  WatchedCall(const c10::OperatorHandle& op, const Arguments& arguments, ThreadState& thread);
  WatchedCall(const WatchedCall&) = delete;
  WatchedCall& operator=(const WatchedCall&) = delete;
  ~WatchedCall();

  void finish(Results results);
  void fail(const c10::Error& error);

 private:
  using Operands = c10::SmallVector<WhynanOperand, 6>;

  bool add(Operands& operands, const at::Tensor& tensor, uint32_t place, bool is_new);
  void gather_inputs();
  void gather_outputs(Results results);
  void pin_arguments() const;

  const c10::OperatorHandle& op_;
  const Arguments& arguments_;
  ThreadState& thread_;
  uint64_t nodes_before_;
  std::optional<c10::impl::ExcludeDispatchKeyGuard> hide_inner_ops_;
  Operands inputs_;
  Operands outputs_;
  WhynanCall call_{};
  bool writes_ = false;
  bool takes_gradients_ = false;
  bool is_complete_ = true;
};

}  // namespace whynan::torch_adapter
