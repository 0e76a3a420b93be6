#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "held_value.h"
#include "no_gil.h"
#include "owned_operand.h"
#include "whynan/record/operand_list.h"
#include "whynan/replay/in_place_call.h"
#include "whynan/replay/value_call.h"

namespace whynan::python {
namespace {

namespace nb = nanobind;

using Operands = const std::vector<OwnedOperand*>&;

// An adapter's function from a Trial to the Replay of whynan/_replay.py. It is made and destroyed with the
// GIL, and run without.
class PythonReplayer final : public Replayer {
 public:
  explicit PythonReplayer(nb::handle function) : function_(function) {}

  Replay run(const Trial& trial) override {
    const nb::gil_scoped_acquire acquire;
    const nb::object argument = nb::cast(trial);
    last_ = nb::steal(wait_if_unwound([&] { return PyObject_CallOneArg(function_.ptr(), argument.ptr()); }));
    if (!last_.is_valid()) throw nb::python_error();
    return {.twins = twins_.read(last_.attr("twins")),
            .alive = alive_.read(last_.attr("alive")),
            .obstacle = nb::cast<std::string>(last_.attr("obstacle")),
            .ops = nb::cast<int64_t>(last_.attr("ops")),
            .is_exact = nb::cast<bool>(last_.attr("is_exact")),
            .can_redraw = nb::cast<bool>(last_.attr("can_redraw")),
            .refused_at = nb::cast<std::optional<Place>>(last_.attr("refused_at"))};
  }

 private:
  // The operands point into this, and into the Python objects.
  struct Tensors {
    std::vector<Operand> read(nb::handle list) {
      std::vector<OwnedOperand*> owned;
      if (nb::try_cast(list, owned)) {
        raw = raw_operands(owned);
        const std::span<const Operand> assigned = operands.assign(raw);
        return {assigned.begin(), assigned.end()};
      }
      const auto held = nb::cast<std::vector<HeldValue*>>(list);
      const ReleasedGil release;
      std::vector<Operand> values;
      values.reserve(held.size());
      for (HeldValue* one : held) {
        values.push_back(operand_of(one->value));
        storages.push_back(one->value.storage);
      }
      return values;
    }

    std::vector<WhynanOperand> raw;
    OperandList operands;
    std::vector<std::shared_ptr<TrackedStorage>>
        storages;  // a value that is listed twice may get a second one
  };

  nb::handle function_;
  nb::object last_;
  Tensors twins_;
  Tensors alive_;
};

void check_in_place(CompiledProgram& program, uint32_t stack, Operands inputs, Operands outputs,
                    Operands probes, bool backward, bool differentiable, nb::handle replay) {
  const std::vector<WhynanOperand> taken = raw_operands(inputs);
  const std::vector<WhynanOperand> given = raw_operands(outputs);
  const std::vector<WhynanOperand> probed = raw_operands(probes);
  PythonReplayer replayer(replay);
  const ReleasedGil release;
  check_call(program,
             {.stack = stack,
              .inputs = taken.data(),
              .input_count = taken.size(),
              .outputs = given.data(),
              .output_count = given.size(),
              .running_node = backward ? 1U : 0U,
              .differentiable = differentiable},
             probed, replayer);
}

CompiledProgram::Outcome examine_values(CompiledProgram& program, const Place& place, Held inputs,
                                        Held outputs, nb::handle replay, bool is_due,
                                        std::vector<CompiledCall::Trip> trips, bool is_flagged,
                                        int64_t variant) {
  PythonReplayer replayer(replay);
  const ReleasedGil release;
  Lent taken(inputs);
  Lent given(outputs);
  ValueCall call(place, {taken.data(), taken.size()}, {given.data(), given.size()});
  call.trips = std::move(trips);
  call.is_flagged = is_flagged;
  call.variant = variant;
  return program.examine(call, replayer, is_due);
}

}  // namespace

void bind_replay(nb::module_& module) {
  using nb::arg;
  nb::class_<Trial>(module, "Trial").def("join", &Trial::join);
  const nb::class_<CompiledCall::Trip> trip(module, "Trip");
  module.def("trips_among", [](Held probes) { return trips_among(Lent(probes)); });
  nb::enum_<CompiledProgram::Outcome>(module, "Outcome")
      .value("STOOD_IN", CompiledProgram::Outcome::kStoodIn)
      .value("EXPLAINED", CompiledProgram::Outcome::kExplained)
      .value("UNEXPLAINED", CompiledProgram::Outcome::kUnexplained);
  nb::class_<CompiledProgram>(module, "CompiledProgram")
      .def(
          "__init__",
          [](CompiledProgram* program, std::string name, std::string advice, int64_t ops, Risk risk,
             bool has_float16, bool is_portable, int64_t held_elements, std::optional<std::string> gap) {
            new (program) CompiledProgram({std::move(name),
                                           std::move(advice),
                                           {ops, risk, held_elements},
                                           has_float16,
                                           is_portable,
                                           std::move(gap)});
          },
          arg("name"), arg("advice"), arg("ops"), arg("risk") = Risk::kNone, arg("has_float16") = false,
          arg("is_portable") = false, arg("held_elements") = 0, arg("gap") = nb::none())
      .def_prop_ro("can_hide_harm", &CompiledProgram::can_hide_harm)
      .def(
          "is_spot_check_due",
          [](CompiledProgram& program, Held inputs) {
            std::vector<ReplayCache::Input> views;
            for (const HeldValue* input : inputs) views.push_back({input->value.view});
            return program.is_spot_check_due(views);
          },
          NoGil())
      .def("examine", examine_values, arg("call"), arg("inputs"), arg("outputs"), arg("replay"),
           arg("is_due") = false, arg("trips") = nb::list(), arg("is_flagged") = false, arg("variant") = 0)
      .def("check_in_place", check_in_place)
      .def("failed", [](CompiledProgram& program, nb::handle replay) {
        PythonReplayer replayer(replay);
        const ReleasedGil release;
        program.failed(replayer);
      });
}

}  // namespace whynan::python
