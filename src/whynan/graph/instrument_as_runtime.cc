#include <algorithm>
#include <functional>

#include "whynan/graph/debug_nodes.h"
#include "whynan/graph/instrument.h"

namespace whynan::graph {
namespace {

// What a Copy needs to know of its debug ops, to skip its work while all are gated off.
std::vector<std::string> specs_of(const Watch& watch) {
  std::vector<std::string> specs;
  for (const DebugOp& op : watch.ops) {
    const bool is_gated = std::any_of(op.attributes.begin(), op.attributes.end(), [](const auto& attribute) {
      return attribute.first == "gated_grpc" && std::get<bool>(attribute.second);
    });
    for (const std::string& url : watch.urls) specs.push_back(op.name + ";" + url + (is_gated ? ";1" : ";0"));
  }
  return specs;
}

// As TensorFlow writes them: by name, and once for each edge.
void sort_controls(Node& node) {
  const auto controls = std::find_if(node.inputs.begin(), node.inputs.end(), std::mem_fn(&Input::is_control));
  std::sort(controls, node.inputs.end(), [](const Input& a, const Input& b) { return a.text < b.text; });
}

int64_t instrument_partition(Graph& graph, Body& body, Selection& selection) {
  DebugNodes nodes(graph, body, selection);
  std::map<const Watch*, std::span<const std::string_view>> specs;
  int64_t watched = 0;
  for (int32_t index = 0; index < std::ssize(body.nodes); ++index) {
    Node& node = body.nodes[index];
    if (!node.is_known) selection.leave_out("the outputs of " + std::string(node.op) + " are unknown");
    const bool enters = node.op == "Enter" || node.op == "RefEnter";
    // The Merge behind these would wait for a debug node that only some iterations run.
    const bool holds_back_readers = !enters && node.op != "NextIteration" && node.op != "RefNextIteration";
    if (enters && graph.integer_attribute(node, kIterations) > 1) {
      node.patches = {{kIterations, int64_t{1}}};
      node.is_edited = true;
    }
    for (int32_t slot = 0; slot < std::ssize(node.outputs); ++slot) {
      const Watch* watch = selection.choose(body, node, slot).watch;
      if (watch == nullptr || watch->ops.empty() || watch->urls.empty()) continue;
      ++watched;
      const Type type = node.outputs[slot].type;
      const std::string number = std::to_string(slot);
      const std::string_view copy = graph.keep({"__copy_", node.name, "_", number});
      if (!specs.contains(watch)) specs[watch] = keep_texts(graph, specs_of(*watch));
      Node& added = nodes.add(copy, type.kind == Type::kString ? "CopyHost" : "Copy",
                              nodes.reference(node, slot), type);
      added.patches.insert(added.patches.end(),
                           {{"debug_ops_spec", specs[watch]}, {"tensor_name", std::string_view()}});
      const std::string prefix =
          std::string("__dbg_").append(node.name).append(":").append(number).append("_");
      const std::vector<Input> controls = nodes.add_ops(*watch, node, slot, copy, prefix, false);
      for (const Consumers::Use use : nodes.consumers().of(index)) {
        Input& input = body.nodes[use.node].inputs[use.input];
        if (input.is_control() || input.slot != slot) continue;
        if (!type.is_reference) input.text = copy;
        body.nodes[use.node].is_edited = true;
        if (holds_back_readers) nodes.wait_for(use.node, controls);
      }
    }
  }
  for (Node& node : body.nodes) {
    if (node.is_edited) sort_controls(node);
  }
  nodes.finish();
  return watched;
}

}  // namespace

int64_t instrument_as_runtime(Graph& graph, Selection& selection) {
  int64_t watched = 0;
  for (Body& body : graph.bodies) {
    if (body.role == Body::kMain) watched += instrument_partition(graph, body, selection);
  }
  return watched;
}

}  // namespace whynan::graph
