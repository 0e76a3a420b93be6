#include "whynan/replay/region.h"

#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "no_gil.h"
#include "owned_operand.h"

namespace whynan::python {
namespace {

namespace nb = nanobind;

using Operands = const std::vector<OwnedOperand*>&;

// It points into its operands, which the binding keeps alive.
struct RegionCall {
  RegionCall(uint32_t stack, Operands inputs, Operands outputs, bool backward, bool differentiable)
      : inputs(raw_operands(inputs)),
        outputs(raw_operands(outputs)),
        raw{.stack = stack,
            .inputs = this->inputs.data(),
            .input_count = inputs.size(),
            .outputs = this->outputs.data(),
            .output_count = outputs.size(),
            .running_node = backward ? 1U : 0U,
            .differentiable = differentiable} {}
  RegionCall(const RegionCall&) = delete;
  RegionCall& operator=(const RegionCall&) = delete;

  std::vector<WhynanOperand> inputs;
  std::vector<WhynanOperand> outputs;
  WhynanCall raw;
};

}  // namespace

void bind_region(nb::module_& module) {
  nb::class_<RegionCall>(module, "RegionCall")
      .def(nb::init<uint32_t, Operands, Operands, bool, bool>(), nb::keep_alive<1, 3>(),
           nb::keep_alive<1, 4>());
  nb::class_<Region>(module, "Region")
      .def(nb::init<int64_t, Risk>())
      .def(
          "passes", [](Region& region, const RegionCall& call) { return region.passes(call.raw); }, NoGil())
      .def_static(
          "explains",
          [](const RegionCall& call, Operands twins, Operands others) {
            return Region::explains(call.raw, {raw_operands(twins), raw_operands(others)});
          },
          NoGil())
      .def(
          "settle",
          [](Region& region, const RegionCall& call, Operands twins, Operands others, bool has_ended,
             bool is_exact) {
            region.settle(call.raw, {raw_operands(twins), raw_operands(others), has_ended, is_exact});
          },
          NoGil());
}

}  // namespace whynan::python
