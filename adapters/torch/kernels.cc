#include "kernels.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/_local_scalar_dense_ops.h>
#include <ATen/ops/add_ops.h>
#include <ATen/ops/addcdiv_ops.h>
#include <ATen/ops/addcmul_ops.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/bmm_ops.h>
#include <ATen/ops/clone_ops.h>
#include <ATen/ops/copy_ops.h>
#include <ATen/ops/div_ops.h>
#include <ATen/ops/exp_ops.h>
#include <ATen/ops/fill_ops.h>
#include <ATen/ops/lerp_ops.h>
#include <ATen/ops/log_ops.h>
#include <ATen/ops/mm_ops.h>
#include <ATen/ops/mul_ops.h>
#include <ATen/ops/neg_ops.h>
#include <ATen/ops/pow_ops.h>
#include <ATen/ops/relu_ops.h>
#include <ATen/ops/rsqrt_ops.h>
#include <ATen/ops/sigmoid_backward_ops.h>
#include <ATen/ops/sigmoid_ops.h>
#include <ATen/ops/silu_ops.h>
#include <ATen/ops/sqrt_ops.h>
#include <ATen/ops/sub_ops.h>
#include <ATen/ops/sum_ops.h>
#include <ATen/ops/tanh_backward_ops.h>
#include <ATen/ops/tanh_ops.h>
#include <ATen/ops/threshold_backward_ops.h>
#include <ATen/ops/zero_ops.h>

#include <atomic>
#include <forward_list>
#include <unordered_map>

#include "collectives.h"
#include "flat_map.h"
#include "sentinel.h"
#include "shadow.h"
#include "subclasses.h"
#include "tensors.h"
#include "watched_call.h"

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

struct Thread : ThreadState {
  FlatMap<const OpPlan*> plans;  // by the address of the schema
  uint32_t removed_before = 0;   // see removed_ops
};

class RemovalCounter final : public c10::OpRegistrationListener {
  void onOperatorRegistered(const c10::OperatorHandle& /*op*/) override {}
  void onOperatorDeregistered(const c10::OperatorHandle& /*op*/) override { ++removed_ops; }
};

// Not inlined, or each use of the result would look the thread's storage up again.
[[gnu::noinline]] Thread& this_thread() {
  thread_local Thread thread;
  return thread;
}

struct Watching {
  const OpPlan* plan = nullptr;  // null: pass the call on
  Thread* thread = nullptr;
};

bool is_composite(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey(DispatchKey::CPU) &&
         !op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd);
}

OpPlan plan_for(const c10::OperatorHandle& op) {
  OpPlan plan = ask_plan(op.schema().name(), op.schema().overload_name());
  if (plan.op != nullptr && plan.roles.size() != op.schema().arguments().size())
    return {.gap = "ops that were defined anew with other arguments; give each a new name"};
  plan.is_collective = plan.roles.find(kGroup) != std::string::npos;
  // On the CPU a foreach op is a loop over plain ones.
  const bool is_loop = op.schema().name().starts_with("aten::_foreach_") && host_device == 0;
  plan.is_made_of_ops_on_host =
      is_loop || (is_composite(op) && op.hasKernelForDispatchKey(DispatchKey::CUDA));
  plan.is_built_in =
      op.schema().getNamespace() == "aten" || op.schema().name().starts_with("whynan::triton_");
  plan.is_random = plan.is_built_in && op.hasTag(at::Tag::nondeterministic_seeded);
  plan.writes = plan.roles.find_first_of({kWritten, kOut, kStatistics}) != std::string::npos;
  if (plan.op == nullptr) return plan;
  plan.treatment = api->sentinel()->treatment(plan.op);
  plan.updates_in_place = api->sentinel()->updates_in_place(plan.op);
  return plan;
}

// A plan outlives the thread that first needed it, since a tape may.
const OpPlan* lasting_plan_for(const c10::OperatorHandle& op) {
  static auto& plans = *new std::unordered_map<c10::OperatorName, std::forward_list<OpPlan>>;
  OpPlan plan = plan_for(op);
  const std::lock_guard lock(storage_mutex());
  // A library may define an op anew.
  std::forward_list<OpPlan>& known = plans[op.operator_name()];
  if (known.empty() || known.front() != plan) known.push_front(std::move(plan));
  return &known.front();
}

Watching how_to_watch(const c10::OperatorHandle& op, DispatchKeySet keys) {
  if (!is_active || keys.has_any(kCallsAgain)) return {};
  Thread& thread = this_thread();
  if (const uint32_t removed = removed_ops; std::exchange(thread.removed_before, removed) != removed)
    thread.plans.clear();
  const auto key = reinterpret_cast<uintptr_t>(&op.schema());
  const OpPlan** known = thread.plans.find(key);
  const OpPlan* plan = known != nullptr ? *known : thread.plans.insert(key, lasting_plan_for(op));
  if (!plan->gap.empty()) api->unwatched(plan->gap.c_str(), true);
  if (plan->op == nullptr || (thread.inside_in_place_op && !plan->is_clone)) return {};
  if (plan->is_made_of_ops_on_host && !keys.has_backend(c10::BackendComponent::CUDABit)) return {};
  if (report_due_calls != nullptr) run_due_reports();
  return {plan, &thread};
}

void finish(sentinel::Call& call, shadow::Call& shadowed, Results results) {
  call.finish(results);
  if (shadowed.has_begun()) shadowed.finish(results, call.facts());
}

void boxed_kernel(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  keys = keys & kBelowUs;
  const auto [plan, thread] = how_to_watch(op, keys);
  if (plan == nullptr) {
    const InsidePythonDispatch watch_inside(keys);
    return op.redispatchBoxed(keys, stack);
  }
  const size_t start = stack->size() - plan->roles.size();
  const Arguments arguments{*plan, {stack->end() - std::ssize(plan->roles), stack->end()}};
  shadow::Call shadowed(op, arguments);
  if (plan->is_collective) {
    if (shadowed.has_begun()) shadowed.finish({}, {});
    if (sentinel::is_on) sentinel::before_collective(arguments);
    announce_collective(arguments);
    const c10::impl::ExcludeDispatchKeyGuard hide_inner_ops(kKey);
    return op.redispatchBoxed(keys, stack);
  }
  sentinel::Call call(op, arguments, *thread);
  try {
    op.redispatchBoxed(keys, stack);
  } catch (const c10::Error&) {
    call.fail();
    throw;
  }
  finish(call, shadowed, Results(*stack).slice(start));
}

// Holds no reference to a tensor: torch takes the GIL whenever one that Python owns gains or loses its
// second.
class BorrowedArguments : public Arguments {
 public:
  template <class... Parameters>
  explicit BorrowedArguments(const OpPlan& of, const Parameters&... parameters) : Arguments{of} {
    (add(parameters), ...);
  }
  BorrowedArguments(const BorrowedArguments&) = delete;
  BorrowedArguments& operator=(const BorrowedArguments&) = delete;
  ~BorrowedArguments() {
    for (c10::IValue& value : values) {
      if (value.isTensor()) Traits::destroyBorrow(value.toTensor());
    }
  }

 private:
  using Traits = c10::MaybeOwnedTraits<at::Tensor>;

  void add(const at::Tensor& tensor) { values.emplace_back(Traits::createBorrow(tensor)); }
  void add(const std::optional<at::Tensor>& tensor) = delete;
  void add(const auto& other) { values.emplace_back(other); }
};

// The same with no boxing on the way to the op, which costs a small op a tenth of its time.
template <class Signature>
class TypedKernel;

template <class Result, class... Parameters>
class TypedKernel<Result(Parameters...)> final : public c10::OperatorKernel {
 public:
  using Redispatch = Result (*)(DispatchKeySet, Parameters...);
  TypedKernel(c10::OperatorHandle op, Redispatch redispatch) : op_(std::move(op)), redispatch_(redispatch) {}

  Result operator()(DispatchKeySet keys, Parameters... parameters) {
    keys = keys & kBelowUs;
    const auto [plan, thread] = how_to_watch(op_, keys);
    if (plan == nullptr) {
      const InsidePythonDispatch watch_inside(keys);
      return redispatch_(keys, parameters...);
    }
    const BorrowedArguments arguments(*plan, parameters...);
    shadow::Call shadowed(op_, arguments);
    sentinel::Call call(op_, arguments, *thread);
    try {
      Result result = redispatch_(keys, parameters...);
      if constexpr (std::is_same_v<Result, at::Tensor>) {
        finish(call, shadowed, c10::IValue(result));
      } else {
        finish(call, shadowed, {});
      }
      return result;
    } catch (const c10::Error&) {
      call.fail();
      throw;
    }
  }

 private:
  c10::OperatorHandle op_;
  Redispatch redispatch_;
};

using Kernels = std::unordered_map<c10::OperatorName, c10::KernelFunction>;

template <class Op>
void add_typed_kernel(Kernels& kernels) {
  using Kernel = TypedKernel<typename Op::schema>;
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name);
  kernels[op.operator_name()] = c10::KernelFunction::makeFromUnboxedFunctor<false, Kernel>(
      std::make_unique<Kernel>(op, &Op::redispatch));
}

template <class... Ops>
Kernels typed_kernels() {
  Kernels kernels;
  (add_typed_kernel<Ops>(kernels), ...);
  return kernels;
}

// Whether an op has no values of its own: it makes a view, or is made of other ops, which are seen.
bool is_transparent(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  if (schema.name() == "aten::lift_fresh" || schema.name() == "aten::set_") return false;
  if (schema.name() == "aten::logdet")
    return false;  // its parts would show a NaN of its own as the user's literal
  if (schema.getNamespace() == "profiler" || schema.name() == "aten::_unsafe_view") return true;
  const bool is_view =
      std::any_of(schema.returns().begin(), schema.returns().end(), [](const c10::Argument& result) {
        return result.alias_info() != nullptr && !result.alias_info()->isWrite();
      });
  return (is_composite(op) && !op.hasKernelForDispatchKey(DispatchKey::CUDA)) || is_view ||
         op.hasTag(at::Tag::inplace_view);
}

}  // namespace

void set_active(bool active) { is_active = active; }

bool& is_thread_only_shadowed() { return this_thread().is_only_shadowed; }

void register_kernels() {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  // The ops that optimizers and small layers are made of.
  namespace ops = at::_ops;
  Kernels kernels =
      typed_kernels<ops::add_Tensor, ops::add__Tensor, ops::sub_Tensor, ops::sub__Tensor, ops::mul_Tensor,
                    ops::mul__Tensor, ops::div_Tensor, ops::div__Tensor, ops::mul_Scalar, ops::div_Scalar,
                    ops::pow_Tensor_Scalar, ops::addcmul_, ops::addcdiv_, ops::lerp__Scalar, ops::copy_,
                    ops::zero_, ops::fill__Scalar, ops::mm, ops::bmm, ops::addmm, ops::neg, ops::sqrt,
                    ops::rsqrt, ops::exp, ops::log, ops::tanh, ops::sigmoid, ops::relu, ops::silu,
                    ops::threshold_backward, ops::tanh_backward, ops::sigmoid_backward, ops::sum_dim_IntList,
                    ops::clone, ops::_local_scalar_dense>();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (op && is_transparent(*op)) kernels[name] = c10::KernelFunction::makeFallthrough();
  }
  // Never destroyed: other threads may run ops while the process exits.
  auto* const handles = new std::vector<c10::RegistrationHandleRAII>;
  handles->push_back(dispatcher.addRegistrationListener(std::make_unique<RemovalCounter>()));
  handles->push_back(dispatcher.registerFallback(
      kKey, c10::KernelFunction::makeFromBoxedFunction<&boxed_kernel>(), "whynan"));
  for (auto& [name, kernel] : kernels) {
    handles->push_back(
        dispatcher.registerImpl(name, kKey, std::move(kernel), std::nullopt, nullptr, "whynan"));
  }
}

}  // namespace whynan::torch_adapter
