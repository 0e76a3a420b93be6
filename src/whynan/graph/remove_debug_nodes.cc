#include <algorithm>
#include <functional>

#include "whynan/graph/instrument.h"
#include "whynan/graph/strip.h"

namespace whynan::graph {
namespace {

bool is_source(const Node& node) { return node.name.ends_with(kSourceSuffix); }

bool is_added(const Node& node) {
  if (node.name.starts_with("__copy_")) return node.op == "Copy" || node.op == "CopyHost";
  if (node.name.starts_with("__dbg_")) return node.op.starts_with("Debug");
  return is_marked(node.name) && !is_source(node);
}

// Each added node passes its first input on.
void bypass(const Body& body, Input& input, bool& is_edited) {
  for (size_t hops = 0; input.node != kNoNode && hops < body.nodes.size(); ++hops) {
    const Node& node = body.nodes[input.node];
    if (!is_added(node) || node.inputs.empty()) return;
    input = node.inputs[0];
    is_edited = true;
  }
}

void restore_iterations(const Graph& graph, Node& node) {
  if (!node.op.ends_with("Enter") && !node.op.ends_with("While")) return;
  const std::optional<int64_t> saved = graph.integer_attribute(node, kSavedIterations);
  if (!saved) return;
  node.patches = {{kIterations, *saved != 0 ? Attribute::Value(*saved) : Attribute::Removed()},
                  {kSavedIterations}};
  node.is_edited = true;
}

// The node that took a name gives it back, and its readers go to the original.
void restore_names(Body& body) {
  std::vector<int32_t> originals(body.nodes.size(), kNoNode);
  for (size_t index = 0; index < body.nodes.size(); ++index) {
    Node& heir = body.nodes[index];
    if (is_marked(heir.name) || heir.inputs.empty() || heir.inputs[0].node == kNoNode) continue;
    Node& original = body.nodes[heir.inputs[0].node];
    if (!is_source(original) ||
        original.name.substr(0, original.name.size() - kSourceSuffix.size()) != heir.name)
      continue;
    original.name = heir.name;
    original.is_fetched = heir.is_fetched;
    original.is_edited = heir.is_removed = true;
    originals[index] = heir.inputs[0].node;
  }
  for (Node& node : body.nodes) {
    for (Input& input : node.inputs) {
      if (input.node != kNoNode && originals[input.node] != kNoNode) input.node = originals[input.node];
    }
  }
}

}  // namespace

bool has_debug_nodes(const Graph& graph) {
  return std::any_of(graph.bodies.begin(), graph.bodies.end(), [](const Body& body) {
    return std::any_of(body.nodes.begin(), body.nodes.end(), is_added);
  });
}

int64_t remove_debug_nodes(Graph& graph) {
  int64_t removed = 0;
  for (Body& body : graph.bodies) {
    for (Node& node : body.nodes) {
      node.is_removed = is_added(node);
      if (node.is_removed) continue;
      const auto waits_for_added = [&](const Input& input) {
        return input.is_control() && input.node != kNoNode && is_added(body.nodes[input.node]);
      };
      if (std::erase_if(node.inputs, waits_for_added) > 0) node.is_edited = true;
      for (Input& input : node.inputs) bypass(body, input, node.is_edited);
      restore_iterations(graph, node);
    }
    for (Body::Result& result : body.results) {
      bypass(body, result.source, result.is_edited);
      if (result.source.node != kNoNode) body.nodes[result.source.node].is_fetched = true;
    }
    restore_names(body);
    removed += std::count_if(body.nodes.begin(), body.nodes.end(), std::mem_fn(&Node::is_removed));
  }
  return removed;
}

}  // namespace whynan::graph
