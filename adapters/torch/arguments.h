#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <cmath>

#include "python_bridge.h"
#include "whynan/record/c_api.h"

namespace whynan::torch_adapter {

// See whynan/_torch/schema.py.
enum Role : char {
  kRead = 'r',
  kWritten = 'w',
  kOut = 'o',
  kStatistics = 'b',
  kScalar = 's',
  kScalars = 'l',
  kOption = 'k',
  kDType = 'd',
  kGroup = 'g',
  kPeer = 'p',
  kTag = 't',
};

inline bool is_scalar_operand(Role role, const c10::IValue& value) {
  if (role == kOption) return value.isDouble() && !std::isfinite(value.toDouble());
  return role == kScalar && (value.isDouble() || value.isInt());
}

// Apart, since a function that calls itself is not inlined.
template <class Visit>
[[gnu::noinline]] void for_each_tensor_in_list(const c10::IValue& list, const Visit& visit, uint32_t place);

// Calls visit(tensor, place), where the place is 0, or counts from 1 in a list.
template <class Visit>
[[gnu::always_inline]] inline void for_each_tensor(const c10::IValue& value, const Visit& visit,
                                                   uint32_t place = 0) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor(), place);
  } else if (value.isList()) {
    for_each_tensor_in_list(value, visit, place);
  }
}

// The same value, with change(tensor) in the place of each tensor.
template <class Change>
c10::IValue map_tensors(const c10::IValue& value, const Change& change) {
  if (value.isTensor()) return value.toTensor().defined() ? c10::IValue(change(value.toTensor())) : value;
  if (!value.isList() || value.isIntList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) changed.push_back(map_tensors(item, change));
  return changed;
}

template <class Visit>
void for_each_tensor_in_list(const c10::IValue& list, const Visit& visit, uint32_t place) {
  for (const c10::IValue& item : list.toListRef()) for_each_tensor(item, visit, ++place);
}

// What an op returned; may be empty if it returned no new tensor.
using Results = c10::ArrayRef<c10::IValue>;

// An op's arguments, kept beyond the call that consumes them.
struct Arguments {
  const OpPlan& plan;
  c10::SmallVector<c10::IValue, 10> values;

  [[nodiscard]] Role role(size_t index) const {
    const auto role = static_cast<Role>(plan.roles[index]);
    if (role != kStatistics) return role;
    return values[static_cast<size_t>(plan.training_argument)].toBool() ? kWritten : kRead;
  }

  // What the op does with the argument's tensors, beyond their role. See WhynanOperandFlag.
  [[nodiscard]] uint8_t flags(size_t index) const {
    if (index == 0 && plan.factor_argument >= 0)
      return values[static_cast<size_t>(plan.factor_argument)].toScalar().equal(0) ? kWhynanUnread : 0;
    return plan.input_flags.empty() ? 0 : plan.input_flags[index];
  }

  template <class Visit>
  void for_each_result(const c10::OperatorHandle& op, Results results, const Visit& visit) const {
    if (plan.only_first_result) results = results.slice(0, 1);
    for (size_t index = 0; index < results.size(); ++index) {
      const c10::AliasInfo* alias = op.schema().returns()[index].alias_info();
      if (alias == nullptr || !alias->isWrite()) for_each_tensor(results[index], visit);
    }
  }

  template <class Visit>
  void for_each_input(const Visit& visit) const {
    for (size_t index = 0; index < values.size(); ++index) {
      if (role(index) == kRead || role(index) == kWritten) for_each_tensor(values[index], visit);
    }
  }

  template <class Visit>
  void for_each_written(const Visit& visit) const {
    for (size_t index = 0; index < values.size(); ++index) {
      if (role(index) == kWritten || role(index) == kOut) for_each_tensor(values[index], visit);
    }
  }

  // Then autograd may clone what the op overwrites.
  [[nodiscard]] bool is_differentiable_write() const {
    if (!plan.writes || !c10::GradMode::is_enabled()) return false;
    bool takes_gradients = false;
    for (const c10::IValue& value : values)
      for_each_tensor(value,
                      [&](const at::Tensor& tensor, uint32_t) { takes_gradients |= tensor.requires_grad(); });
    bool writes = false;
    for_each_written([&](const at::Tensor&, uint32_t) { writes = true; });
    return takes_gradients && writes;
  }

  // A schema does not always say that its result is a view.
  [[nodiscard]] bool shares_input(const at::Tensor& result) const {
    const auto storage = [](const at::Tensor& tensor) {
      return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
    };
    if (storage(result) == nullptr) return false;
    bool shares = false;
    for_each_input(
        [&](const at::Tensor& input, uint32_t) { shares = shares || storage(input) == storage(result); });
    return shares;
  }
};

}  // namespace whynan::torch_adapter
