#include "rerun.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <cstring>

#include "tensors.h"

namespace whynan::torch_adapter {
namespace {

torch::jit::Stack stand_in_arguments(const Arguments& arguments, double* const* inputs) {
  torch::jit::Stack stack;
  for (size_t index = 0; index < arguments.values.size(); ++index) {
    const c10::IValue& value = arguments.values[index];
    const Role role = arguments.role(index);
    if (is_scalar_operand(role, value)) ++inputs;
    if (role == kScalars) inputs += value.toListRef().size();
    if (role == kDType && value.isInt() && c10::isFloatingType(value.toScalarType())) {
      stack.emplace_back(at::kDouble);
      continue;
    }
    if (value.isDevice()) {
      stack.emplace_back(c10::Device(c10::kCPU));
      continue;
    }
    stack.push_back(map_tensors(value, [&](const at::Tensor& tensor) {
      if (role == kOut)
        return tensor.is_floating_point() ? at::empty(tensor.sizes(), at::kDouble) : tensor.cpu().clone();
      if (double* values = role == kRead || role == kWritten ? *inputs++ : nullptr) {
        return at::from_blob(values, tensor.sizes(), at::kDouble);
      }
      if (tensor.numel() == 0 && tensor.is_floating_point()) return at::empty(tensor.sizes(), at::kDouble);
      return role == kWritten ? tensor.cpu().clone() : tensor.cpu();
    }));
  }
  return stack;
}

}  // namespace

Arguments RerunContext::arguments() const {
  Arguments cut = whole;
  for (size_t index = 0; lane && index < cut.values.size(); ++index) {
    c10::IValue& value = cut.values[index];
    if (!(value.isTensorList() || cut.role(index) == kScalars) || *lane >= value.toListRef().size()) continue;
    c10::impl::GenericList one(value.toList().elementType());
    one.push_back(value.toListRef()[*lane]);
    value = one;
  }
  return cut;
}

bool rerun_in_float64(void* context, double* const* inputs, size_t output, double* result, size_t count) try {
  const c10::OperatorHandle& op = static_cast<const RerunContext*>(context)->op;
  const Arguments arguments = static_cast<const RerunContext*>(context)->arguments();
  const OnlyKernels only_kernels;  // no Python may run while the recorder is locked
  torch::jit::Stack stack = stand_in_arguments(arguments, inputs);
  const Arguments stand_ins{arguments.plan, {stack.begin(), stack.end()}};
  op.callBoxed(&stack);
  at::Tensor wanted;
  size_t index = 0;
  const auto pick = [&](const at::Tensor& tensor, uint32_t) {
    if (index++ == output) wanted = tensor;
  };
  stand_ins.for_each_result(op, stack, pick);
  stand_ins.for_each_written(pick);
  if (!wanted.defined() || static_cast<size_t>(wanted.numel()) != count) return false;
  std::memcpy(result, wanted.to(at::kDouble).contiguous().const_data_ptr(), count * sizeof(double));
  return true;
} catch (const std::exception&) {
  return false;
}

}  // namespace whynan::torch_adapter
