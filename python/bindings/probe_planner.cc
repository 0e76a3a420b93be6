#include "whynan/ops/probe_planner.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "whynan/base/thresholds.h"

namespace whynan::python {

void bind_probe_planner(nanobind::module_& module) {
  namespace nb = nanobind;
  module.attr("LOOP_OPS_TO_REPLAY") = threshold::kLoopOpsToReplay;
  module.attr("MAX_REPLAYED_ITERATIONS") = threshold::kMaxReplayedIterations;
  // Its result shows nothing of a NaN that it was given.
  module.def("only_decides", [](const std::string& neutral_name) {
    const OpTraits op = op_traits(neutral_name);
    return op.is(op_flag::kDecides) && !op.is(op_flag::kMoves | op_flag::kElementwise);
  });
  nb::enum_<Risk>(module, "Risk")
      .value("NONE", Risk::kNone)
      .value("RARE", Risk::kRare)
      .value("COMMON", Risk::kCommon);
  nb::class_<ProbePlanner>(module, "ProbePlanner")
      .def(nb::init<>())
      .def(
          "add_value",
          [](ProbePlanner& planner, uint8_t dtype, bool is_scalar, std::optional<double> constant,
             bool is_checked) {
            return planner.add_value({DType{dtype}, is_scalar, constant, is_checked});
          },
          nb::arg("dtype"), nb::arg("is_scalar"), nb::arg("constant").none(), nb::arg("is_checked"))
      .def("add_op",
           [](ProbePlanner& planner, const std::string& name, std::vector<size_t> operands,
              std::vector<size_t> results) {
             return planner.add_op(name, op_traits(name), std::move(operands), std::move(results));
           })
      .def("add_result", &ProbePlanner::add_result)
      .def("probes_of",
           [](const ProbePlanner& planner, size_t op) {
             std::vector<size_t> values;
             for (const ProbePlanner::Probe& probe : planner.probes_of(op)) values.push_back(probe.value);
             return values;
           })
      .def("outcome_leaves", &ProbePlanner::outcome_leaves)
      .def("risk", &ProbePlanner::risk);
}

}  // namespace whynan::python
