#include <algorithm>
#include <set>

#include "whynan/graph/strip.h"

namespace whynan::graph {
namespace {

// A node that was stripped, and the inputs [first, end) that it read but now only waits for.
struct Stripped {
  int32_t node;
  size_t first;
  size_t end;
};

Stripped strip_node(Graph& graph, Node& node, int32_t index, bool passes_value_on) {
  node.op = passes_value_on ? "Identity" : "NoOp";
  node.kept = passes_value_on ? Node::kTypeAttribute : Node::kInternalAttributes;
  node.is_edited = true;
  Stripped stripped{index, passes_value_on ? 1U : 0U, 0};
  for (stripped.end = stripped.first; stripped.end < node.inputs.size(); ++stripped.end) {
    Input& input = node.inputs[stripped.end];
    if (input.is_control()) break;
    input.text = graph.keep({"^", input.text.substr(0, input.text.find(':'))});
  }
  return stripped;
}

class Pruner {
 public:
  Pruner(Graph& graph, Body& body, Filter& filter)
      : graph_(graph), body_(body), filter_(filter), uses_(body.nodes.size()) {}

  void run(const std::vector<Stripped>& stripped, std::vector<Change>& changes) {
    for (const Node& node : body_.nodes) {
      for (const Input& input : node.inputs) {
        if (input.node != kNoNode && !node.is_removed) ++uses_[input.node];
      }
    }
    is_stripped_.resize(body_.nodes.size());
    for (const Stripped& check : stripped) is_stripped_[check.node] = true;
    for (const Stripped& check : stripped) {
      for (const Input& input : former_data(check)) release(input, changes);
    }
    for (const Stripped& check : stripped) reattach(check);
  }

 private:
  std::span<const Input> former_data(const Stripped& check) {
    return std::span(body_.nodes[check.node].inputs).subspan(check.first, check.end - check.first);
  }

  bool may_go(int32_t index) {
    const Node& node = body_.nodes[index];
    // A control edge from a Switch is live on both of its ways, so the node that reads one way has to stay.
    const auto reads_switch = [&](const Input& input) {
      return input.node != kNoNode && body_.nodes[input.node].op.find("Switch") != std::string_view::npos;
    };
    // An op that changes a reference variable does not count as stateful.
    const auto may_change = [&](const Input& input) {
      if (input.node == kNoNode || input.is_control() || node.op == "Identity") return false;
      const std::vector<Output>& outputs = body_.nodes[input.node].outputs;
      return std::any_of(outputs.begin(), outputs.end(),
                         [](const Output& output) { return output.type.is_reference; });
    };
    const auto is = [&](std::string_view op) { return node.op.find(op) != std::string_view::npos; };
    const bool is_control_flow =
        is("Switch") || is("Merge") || is("Enter") || is("Exit") || is("NextIteration") || is("LoopCond");
    return node.is_known && !node.is_stateful && !node.is_fetched && !is_stripped_[index] &&
           !is("Placeholder") && !is_control_flow &&
           std::none_of(node.inputs.begin(), node.inputs.end(), reads_switch) &&
           std::none_of(node.inputs.begin(), node.inputs.end(), may_change) &&
           filter_.passes(node.name, full_name(body_, node.name), node.op, "");
  }

  void release(const Input& first, std::vector<Change>& changes) {
    for (std::vector<int32_t> pending = {first.node}; !pending.empty();) {
      const int32_t index = pending.back();
      pending.pop_back();
      if (index == kNoNode || --uses_[index] > 0 || !may_go(index)) continue;
      Node& node = body_.nodes[index];
      node.is_removed = true;
      changes.push_back({full_name(body_, node.name), node.op});
      for (const Input& input : node.inputs) pending.push_back(input.node);
    }
  }

  // The check waits for the nodes that stay behind those that went, which keep it in its loop, its branch and
  // its place in order.
  void reattach(const Stripped& check) {
    std::vector<int32_t> pending;
    for (const Input& input : former_data(check)) pending.push_back(input.node);
    std::vector<Input>& inputs = body_.nodes[check.node].inputs;
    const auto first = inputs.begin() + static_cast<ptrdiff_t>(check.first);
    inputs.erase(first, first + std::ssize(pending));
    std::set<int32_t> seen = {kNoNode};
    for (const Input& input : inputs) seen.insert(input.node);
    while (!pending.empty()) {
      const int32_t index = pending.back();
      pending.pop_back();
      if (!seen.insert(index).second) continue;
      const Node& node = body_.nodes[index];
      if (node.is_removed) {
        for (const Input& input : node.inputs) pending.push_back(input.node);
      } else if (!node.inputs.empty() || node.is_stateful) {  // or else a placeholder would have to be fed
        inputs.push_back({graph_.keep({"^", node.name}), index});
      }
    }
  }

  Graph& graph_;
  Body& body_;
  Filter& filter_;
  std::vector<int64_t> uses_;
  std::vector<bool> is_stripped_;
};

}  // namespace

std::vector<Change> strip_checks(Graph& graph, Filter* prune) {
  std::vector<Change> changes;
  for (Body& body : graph.bodies) {
    std::vector<Stripped> stripped;
    for (int32_t index = 0; index < std::ssize(body.nodes); ++index) {
      Node& node = body.nodes[index];
      const std::string_view op = node.op;
      const bool passes_value_on = op == "CheckNumerics" || op == "CheckNumericsV2" || op == "Print";
      if (passes_value_on ? node.inputs.empty() : op != "Assert" && op != "PrintV2") continue;
      stripped.push_back(strip_node(graph, node, index, passes_value_on));
      changes.push_back({full_name(body, node.name), op, node.op});
    }
    if (prune != nullptr) Pruner(graph, body, *prune).run(stripped, changes);
  }
  return changes;
}

}  // namespace whynan::graph
