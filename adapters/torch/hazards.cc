#include "hazards.h"

#include "sink_scan.h"
#include "tensors.h"

namespace whynan::torch_adapter {
namespace {

// For a cast or a copy.
bool makes_integers(const Arguments& arguments) {
  bool makes = false;
  const auto meet = [&](c10::ScalarType type) { makes = makes || c10::isIntegralType(type, false); };
  arguments.for_each_written([&](const at::Tensor& tensor, uint32_t) { meet(tensor.scalar_type()); });
  for (size_t index = 0; index < arguments.values.size(); ++index) {
    if (arguments.role(index) == kDType && arguments.values[index].isInt())
      meet(arguments.values[index].toScalarType());
  }
  return makes;
}

}  // namespace

std::optional<c10::Device> gpu_of(const Arguments& arguments) {
  std::optional<c10::Device> gpu;
  bool touches_host = false;
  const auto meet = [&](c10::Device device, bool counts_on_host) {
    if (device.is_cuda()) gpu = device;
    touches_host = touches_host || (device.is_cpu() && counts_on_host);
  };
  // Any other op may take a number from the host.
  const bool copies = arguments.plan.treatment == kWhynanCasts;
  for (const c10::IValue& value : arguments.values) {
    if (value.isDevice()) meet(value.toDevice(), true);
    for_each_tensor(value, [&](const at::Tensor& tensor, uint32_t) { meet(tensor.device(), copies); });
  }
  return touches_host ? std::nullopt : gpu;
}

c10::SmallVector<at::Tensor, 4> hazards_of(const Arguments& arguments) {
  const WhynanTreatment treatment = arguments.plan.treatment;
  if (treatment == kWhynanPlain || treatment == kWhynanAllocates || treatment == kWhynanDividesByNorm)
    return {};
  if (treatment == kWhynanCasts && !makes_integers(arguments)) return {};
  auto inputs = inputs_of(
      arguments, arguments.plan.is_random || treatment == kWhynanCasts ? is_read : is_read_or_written);
  if (treatment == kWhynanDividesByFirst) {
    // A power divides only if its exponent is negative.
    const auto& values = arguments.values;
    const bool is_rising = values.size() > 1 && values[1].isScalar() && !values[1].toScalar().isComplex() &&
                           values[1].toScalar().toDouble() >= 0;
    if (is_rising) return {};
  }
  if (treatment == kWhynanDividesByLast && !arguments.plan.has_lanes && !inputs.empty())
    inputs.erase(inputs.begin());
  return inputs;
}

c10::SmallVector<at::Tensor, 1> hazards_among(Results results, const OpPlan& plan) {
  if (plan.treatment != kWhynanDividesByNorm || results.size() < 2 || !results.back().isTensor()) return {};
  const at::Tensor& inverse = results.back().toTensor();
  if (!has_floats(inverse) || !inverse.is_cuda()) return {};
  const OnlyKernels only_kernels;
  return {inverse.reciprocal()};
}

}  // namespace whynan::torch_adapter
