// Models: read, instrumented, written, read again, stripped and written again.

#include "fuzz/targets.h"
#include "whynan/formats/onnx/one_node.h"
#include "whynan/formats/onnx/onnx.h"
#include "whynan/formats/onnx/probed_model.h"
#include "whynan/formats/tf_graph/tf_graph.h"
#include "whynan/graph/instrument.h"
#include "whynan/graph/strip.h"

namespace whynan::fuzz {
namespace {

graph::Selection every_tensor() {
  return {{{"*", -1, {{"DebugNumericSummary", {{"mute_if_healthy", true}}}}, {"file://dump"}, true}}, {}};
}

// Returns the model as `edit` left it.
template <class Edit>
std::string edit_tf_model(const std::string& model, bool is_saved_model, std::string_view ops, Edit edit) {
  graph::Graph graph = is_saved_model ? tf::read_saved_model(model) : tf::read_graph_def(model);
  tf::learn_ops(graph, is_saved_model ? tf::op_lists_of(model) : std::vector{ops});
  edit(graph);
  Pieces out;
  (is_saved_model ? tf::write_saved_model : tf::write_graph_def)(model, graph, out);
  return out.joined();
}

void strip_tf_graph(graph::Graph& graph) {
  graph::Filter prunable;
  graph::remove_debug_nodes(graph);
  graph::strip_checks(graph, &prunable);
}

template <class Edit>
std::string edit_onnx_model(const std::string& model, Edit edit) {
  std::set<std::string> data_files;
  graph::Graph graph = onnx::read_model(model, data_files);
  edit(graph);
  Pieces out;
  onnx::write_model(model, graph, out);
  return out.joined();
}

void add_onnx_health(graph::Graph& graph) {
  graph::Selection selection = every_tensor();
  onnx::infer_types(graph);
  if (!graph::has_debug_nodes(graph)) onnx::add_health_outputs(graph, selection);
}

// As a replay in ONNX Runtime does.
void split_into_nodes(const onnx::Program& program, const onnx::Plan& plan) {
  for (const auto& [name, stored] : plan.stored) onnx::constant_model(stored, "");
  for (const onnx::Step& step : plan.steps) {
    const std::vector<std::string> types(onnx::one_node_inputs(step).size(), "tensor(float)");
    onnx::one_node_model(program, step, types);
    (void)step.non_finite_fill();
    for (const onnx::Plan& body : step.bodies) split_into_nodes(program, body);
  }
}

}  // namespace

// The first part is the model, and the last has the OpList that a GraphDef needs.
void fuzz_tf_graph(const Input& input) {
  if (input.empty()) return;
  const auto edited = [&](const std::string& model, auto edit) {
    return edit_tf_model(model, input[0].name == "saved_model", input.back().bytes, edit);
  };
  const auto instrument = [&](graph::Graph& graph) {
    graph::Selection selection = every_tensor();
    if (graph::has_debug_nodes(graph)) return;
    (input[0].name == "partition" ? graph::instrument_as_runtime : graph::instrument)(graph, selection);
  };
  unless_refused([&] { edited(input[0].bytes, strip_tf_graph); });
  unless_refused([&] { edited(edited(input[0].bytes, instrument), strip_tf_graph); });
}

// The first part is the model, and the others are its external data.
void fuzz_onnx(const Input& input) {
  if (input.empty()) return;
  fuzz_weight_files(input);
  const std::string& model = input[0].bytes;
  unless_refused(
      [&] { edit_onnx_model(edit_onnx_model(model, add_onnx_health), onnx::remove_health_outputs); });
  unless_refused([&] {
    const onnx::Program program(model);
    const onnx::Survey survey = onnx::survey(program, [&](std::string_view, const onnx::Stored& stored) {
      return stored.is_raw && stored.file.empty()
                 ? std::string_view(model).substr(stored.offset, stored.length)
                 : "";
    });
    onnx::write_probed_model(model, {}, survey.measures, [](const Pieces& probed) {
      onnx::relocated(probed.joined(), {{"data", "moved"}});
    });
    split_into_nodes(program, program.main);
  });
}

}  // namespace whynan::fuzz
