#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "../../adapters/xla/calls.h"
#include "bindings.h"
#include "held_value.h"
#include "no_gil.h"

namespace whynan::python {
namespace {

namespace nb = nanobind;
using xla::Calls;

int64_t define(Calls& calls, const Place& place, const std::vector<uint8_t>& codes, std::vector<Shape> shapes,
               size_t inputs, std::vector<size_t> telling, int64_t ops,
               std::vector<std::pair<int64_t, int64_t>> gradients, std::vector<size_t> weights, bool updates,
               bool is_one_op, bool adds) {
  std::vector<DType> dtypes(codes.size());
  std::transform(codes.begin(), codes.end(), dtypes.begin(), [](uint8_t code) { return DType{code}; });
  const size_t outputs = shapes.size() - inputs;
  return calls.define({place, std::move(dtypes), std::move(shapes), inputs, outputs, std::move(telling), ops,
                       std::move(gradients), std::move(weights), updates, is_one_op, adds});
}

void check(Calls& calls, int64_t number, Held holders) {
  std::vector<Value> values;
  for (const HeldValue* holder : holders) values.push_back(holder->value);
  calls.check_copies(number, values);
}

nb::list as_bytes(std::vector<std::string>& contents) {
  nb::list list;
  for (std::string& content : contents) {
    list.append(nb::bytes(content.data(), content.size()));
    std::string().swap(content);
  }
  return list;
}

nb::list take_samples(xla::Samples& samples) {
  nb::list taken;
  for (auto& [number, contents] : samples.take()) taken.append(nb::make_tuple(number, as_bytes(contents)));
  return taken;
}

nb::list take_steps(xla::Steps& steps) {
  nb::list taken;
  for (xla::Steps::Call& call : steps.take())
    taken.append(nb::make_tuple(call.program, call.losses, call.hashes, as_bytes(call.inputs)));
  return taken;
}

nb::list take_suspects(Calls& calls) {
  nb::list suspects;
  for (xla::Suspect& suspect : calls.take_suspects())
    suspects.append(
        nb::make_tuple(suspect.program, as_bytes(suspect.contents), suspect.homes, suspect.tripped));
  return suspects;
}

}  // namespace

void bind_xla(nb::module_& module) {
  nb::class_<Calls>(module, "XlaCalls")
      .def_prop_ro("handler", [](Calls&) { return nb::capsule(reinterpret_cast<void*>(&Calls::handle)); })
      .def("define", define)
      .def("check", check, NoGil())
      .def("passed", &Calls::passed, NoGil())
      .def("set_weights", &Calls::set_weights)
      .def("is_weight", &Calls::is_weight)
      .def("set_watching", &Calls::set_watching, NoGil())
      .def("take_suspects", take_suspects)
      .def("has_suspects", &Calls::has_suspects)
      .def("ended_well", [](Calls& calls) {
        return Calls::take_ended() && !calls.has_suspects() && !calls.samples().has_any();
      });
  nb::class_<xla::Samples>(module, "XlaSamples")
      .def("set_sampled", &xla::Samples::set_sampled)
      .def("rest", &xla::Samples::rest)
      .def("is_sampled", &xla::Samples::is_sampled)
      .def("has_any", &xla::Samples::has_any)
      .def("take", take_samples);
  nb::class_<xla::Steps>(module, "XlaSteps")
      .def("define", &xla::Steps::define)
      .def("set_wanted", &xla::Steps::set_wanted)
      .def("has_any", &xla::Steps::has_any)
      .def("take", take_steps);
  module.attr("xla_steps") = nb::cast(&Calls::instance().steps(), nb::rv_policy::reference);
  module.attr("xla_samples") = nb::cast(&Calls::instance().samples(), nb::rv_policy::reference);
  module.attr("xla_calls") = nb::cast(&Calls::instance(), nb::rv_policy::reference);
}

}  // namespace whynan::python
