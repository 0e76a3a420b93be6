#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <future>

#include "bindings.h"
#include "held_value.h"
#include "no_gil.h"
#include "tensorflow/c_api.h"
#include "tensorflow/kernel.h"
#include "tensorflow/plugin.h"
#include "tensorflow_eager.h"

namespace whynan::python {
namespace {

namespace nb = nanobind;
using namespace tf_adapter;

// Never released: a graph may run while Python ends.
nb::handle describe_callback;
nb::handle replay_callback;
nb::handle missed_callback;

// Runs that this thread has started from Python, and for which it has let go of the GIL.
thread_local int own_runs = 0;

// Each node's name and op, for the graphs that got no probes for want of the GIL.
using NamedNodes = std::vector<std::pair<std::string, std::string>>;
std::mutex missed_mutex;
auto& missed_graphs = *new std::vector<NamedNodes>;

// With the GIL. Only Python can tell whether they were tf.data's.
void report_missed_graphs() {
  std::unique_lock lock(missed_mutex);
  const std::vector<NamedNodes> graphs = std::exchange(missed_graphs, {});
  lock.unlock();
  for (const NamedNodes& nodes : graphs) missed_callback(nodes);
}

// A thread of Python's has to get the GIL again anyway. One of TensorFlow's cannot wait for ever, since the
// TFLite converter holds the GIL while it waits for such threads.
bool is_gil_to_be_had() {
  if (PyGILState_GetThisThreadState() != nullptr) return true;
  constexpr auto kPatience = std::chrono::seconds(2);
  static std::mutex mutex;
  static auto& attempt = *new std::future<void>;
  const std::lock_guard lock(mutex);
  if (attempt.valid() && attempt.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return false;
  attempt = std::async(std::launch::async, [] {
    const nb::gil_scoped_acquire acquire;
    report_missed_graphs();
  });
  return attempt.wait_for(kPatience) == std::future_status::ready;
}

std::optional<Request> describe(const graph::Body& body) {
  // The only other graphs to probe are tf.data's.
  const auto is_element = [](const graph::Node& node) {
    return node.op == "_Arg" && node.name.starts_with("args_");
  };
  if (own_runs == 0 && (std::ranges::none_of(body.nodes, is_element) || PyGILState_Check() != 0))
    return std::nullopt;
  NamedNodes nodes;
  std::vector<std::vector<int32_t>> sources;
  for (const graph::Node& node : body.nodes) {
    nodes.emplace_back(node.name, node.op);
    std::ranges::transform(node.inputs, std::back_inserter(sources.emplace_back()), &graph::Input::node);
  }
  if (!is_gil_to_be_had()) {
    const std::lock_guard lock(missed_mutex);
    missed_graphs.push_back(std::move(nodes));
    return std::nullopt;
  }
  const nb::gil_scoped_acquire acquire;
  try {
    return nb::cast<std::optional<Request>>(describe_callback(nodes, sources));
  } catch (const nb::python_error& error) {
    throw std::runtime_error(nb::repr(error.value()).c_str());
  }
}

nb::list held(std::span<Value> values) {
  nb::list list;
  for (const Value& value : values)
    list.append(nb::cast(new HeldValue(value, nb::none()), nb::rv_policy::take_ownership));
  return list;
}

void replay(const OpSite& site, std::span<Value> inputs, std::span<Value> outputs) {
  const nb::gil_scoped_acquire acquire;
  replay_callback(site.function, site.place.stack, held(inputs), held(outputs));
}

OpSite make_site(std::string_view type, std::string_view written_type, uint32_t stack,
                 std::string_view forward_type, bool backward, bool differentiable) {
  const OpType& run = OpType::of(type);
  const Op* forward = forward_type.empty() ? nullptr : OpType::of(forward_type).op;
  return {&run, {&op_as_written(OpType::of(written_type), run), stack, forward, backward, differentiable}};
}

void bind_node_sites(nb::module_& module) {
  nb::enum_<Variable::Use>(module, "Use")
      .value("OTHER", Variable::kOther)
      .value("PARAMETER", Variable::kParameter)
      .value("STEP_COUNTER", Variable::kStepCounter)
      .value("LOWERED_SCALE", Variable::kLoweredScale);
  nb::class_<Variable>(module, "Variable")
      .def(
          "__init__",
          [](Variable* variable, std::optional<SinkKind> sink, std::string name, Variable::Use use,
             uint64_t optimizer, int64_t rounds) {
            new (variable) Variable{sink, std::move(name), use, {optimizer, rounds}};
          },
          nb::arg("sink").none(), nb::arg("name"), nb::arg("use"), nb::arg("optimizer") = 0,
          nb::arg("rounds") = 0)
      .def_ro("sink", &Variable::sink)
      .def_ro("use", &Variable::use);
  nb::class_<OpSite>(module, "OpSite")
      .def_ro("place", &OpSite::place)
      .def_rw("variable", &OpSite::variable)
      .def_rw("is_loss", &OpSite::is_loss)
      .def_rw("checks_gradient", &OpSite::checks_gradient)
      .def_rw("order", &OpSite::order)
      .def_rw("function", &OpSite::function)
      .def_rw("needs_finite_values", &OpSite::needs_finite_values)
      .def_rw("variable_types", &OpSite::variable_types);
  module.def("make_site", make_site, NoGil());
  module.def(
      "is_write", [](std::string_view type) { return OpType::of(type).kind == OpType::kWrites; }, NoGil());
  module.def(
      "is_followed", [](std::string_view type) { return OpType::of(type).kind != OpType::kIgnored; },
      NoGil());
  module.def(
      "neutral_name", [](std::string_view type) { return OpType::of(type).op->name; }, NoGil());
  nb::class_<Request>(module, "Request")
      .def("__init__",
           [](Request* request, std::vector<OpSite> sites, std::string host,
              const std::set<std::string>& ends, const std::set<std::string>& fed, Request::Dropped dropped) {
             new (request) Request{std::move(sites),
                                   std::move(host),
                                   {ends.begin(), ends.end()},
                                   {fed.begin(), fed.end()},
                                   std::move(dropped)};
           });
}

}  // namespace

void bind_tensorflow(nb::module_& parent) {
  nb::module_ module = parent.def_submodule("tensorflow");
  bind_node_sites(module);
  bind_tensorflow_eager(module);
  module.def("load_api", load_api);
  module.def("register_probe", [](nb::handle describe_graph, nb::handle replay_call, nb::handle note_missed) {
    describe_callback = describe_graph.inc_ref();
    replay_callback = replay_call.inc_ref();
    missed_callback = note_missed.inc_ref();
    describe_graphs_with(describe);
    register_probe(replay);
  });
  module.def("report_missed_graphs", report_missed_graphs);
  module.def("begin_run", [] { ++own_runs; });
  module.def(
      "end_run",
      [] {
        --own_runs;
        report_end_of_graph();
      },
      NoGil());
  module.def("has_stored_overflow", has_stored_overflow);
  module.def("forget_stored_values", forget_stored_values);
  module.def("report_whole_call", report_whole_call, NoGil());
}

}  // namespace whynan::python
