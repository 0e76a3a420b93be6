#include "whynan/graph/instrument.h"

#include <algorithm>

#include "whynan/base/error.h"
#include "whynan/base/words.h"
#include "whynan/graph/debug_nodes.h"

namespace whynan::graph {
namespace {

// Nothing may come between these and the Merge or Switch that reads them. They only pass their input on, so
// that is watched in their name.
bool is_loop_plumbing(const Node& node) {
  return is_one_of(node.op, {"Enter", "RefEnter", "NextIteration", "RefNextIteration", "LoopCond"});
}

class Instrumenter {
 public:
  Instrumenter(Graph& graph, Body& body, Selection& selection)
      : graph_(graph), body_(body), selection_(selection), nodes_(graph, body, selection) {
    for (Body::Result& result : body.results) results_.emplace(result.source.node, &result);
  }

  int64_t run() {
    for (int32_t index = 0; index < std::ssize(body_.nodes); ++index) watch_node(index);
    nodes_.finish();
    return watched_;
  }

 private:
  // Then whoever fetches or reads the name waits for the dump. A control edge serves only the readers.
  [[nodiscard]] bool can_give_up_name(const Node& node) const {
    // A source is fed, or is a variable or constant that a checkpoint or a SavedModel finds by its name.
    if (body_.role != Body::kMain || node.inputs.empty() || node.inputs[0].is_control()) return false;
    if (is_loop_plumbing(node) ||
        is_one_of(node.op, {"Switch", "RefSwitch", "_SwitchN", "PlaceholderWithDefault"}))
      return false;
    // TensorFlow looks inside these by name: to take a loop's gradient, or to load a value into a variable.
    if (node.is_in_context || is_one_of(node.op, {"While", "StatelessWhile", "If", "StatelessIf", "Case",
                                                  "StatelessCase", "Assign"}))
      return false;
    const auto closes_loop = [&](const Input& input) {
      return input.node != kNoNode && is_loop_plumbing(body_.nodes[input.node]);
    };
    if (node.op.ends_with("Merge") && std::any_of(node.inputs.begin(), node.inputs.end(), closes_loop))
      return false;
    return std::none_of(node.outputs.begin(), node.outputs.end(), [&](const Output& output) {
      return output.type.kind == Type::kResource || (output.type.is_reference && node.outputs.size() > 1);
    });
  }

  void watch_node(int32_t index) {
    Node& node = body_.nodes[index];
    if (!node.is_known)
      return selection_.leave_out("the outputs of " + std::string(node.op) + " are unknown");
    if (is_loop_plumbing(node) && (node.inputs.empty() || node.inputs[0].is_control()))
      throw Error(full_name(body_, node.name) + " is part of a loop, but has no input to pass on");
    const std::string_view source = can_give_up_name(node) ? graph_.keep({node.name, kSourceSuffix}) : "";
    const Node renamed{.name = source};
    std::vector<Input> all_controls;
    for (int32_t slot = 0; slot < std::ssize(node.outputs); ++slot) {
      const auto [watch, is_named] = selection_.choose(body_, node, slot);
      if (watch == nullptr || watch->urls.empty() || (node.outputs[slot].type.is_handle() && !is_named))
        continue;
      const std::string_view input = !source.empty()          ? nodes_.reference(renamed, slot)
                                     : is_loop_plumbing(node) ? node.inputs[0].text
                                                              : nodes_.reference(node, slot);
      const std::string prefix =
          std::string(node.name).append(kMark).append(std::to_string(slot)).append("_");
      const std::vector<Input> controls = nodes_.add_ops(*watch, node, slot, input, prefix, true);
      if (controls.empty()) continue;
      ++watched_;
      if (!source.empty()) {
        all_controls.insert(all_controls.end(), controls.begin(), controls.end());
      } else if (is_loop_plumbing(node)) {
        nodes_.wait_for(index, controls);
      } else {
        hold_back_readers(index, slot, input, controls);
      }
    }
    if (!all_controls.empty()) take_name(node, source, all_controls);
  }

  void hold_back_readers(int32_t index, int32_t slot, std::string_view output,
                         const std::vector<Input>& controls) {
    const Node& node = body_.nodes[index];
    std::string_view delayed;
    const auto after_dump = [&] {
      if (!delayed.empty()) return delayed;
      const std::string_view name = graph_.keep({node.name, kMark, std::to_string(slot), "_dumped"});
      Node& identity = nodes_.add(name, "Identity", output, node.outputs[slot].type);
      identity.inputs.insert(identity.inputs.end(), controls.begin(), controls.end());
      return delayed = body_.role == Body::kFunction ? graph_.keep({name, ":output:0"}) : name;
    };
    int32_t last = kNoNode;
    for (const Consumers::Use use : nodes_.consumers().of(index)) {
      Node& reader = body_.nodes[use.node];
      Input& input = reader.inputs[use.input];
      if (input.is_control() || input.slot != slot) continue;
      // TensorFlow cannot take the gradient of a loaded loop that has control inputs.
      if (reader.op.ends_with("While")) {
        input.text = after_dump();
        reader.is_edited = true;
      } else if (use.node != last) {
        nodes_.wait_for(last = use.node, controls);
      }
    }
    for (auto [entry, end] = results_.equal_range(index); entry != end; ++entry) {
      Body::Result& result = *entry->second;
      if (result.source.slot != slot) continue;
      result.source.text = after_dump();
      result.is_edited = true;
    }
  }

  void take_name(Node& node, std::string_view source, const std::vector<Input>& controls) {
    const Type first = node.outputs[0].type;
    Node& heir = nodes_.add(node.name, first.is_reference ? "RefIdentity" : "Identity", source, first);
    node.name = source;
    node.is_edited = true;
    heir.device = node.device;
    if (node.outputs.size() > 1) {
      std::vector<Type> types = {first};
      for (int32_t slot = 1; slot < std::ssize(node.outputs); ++slot) {
        heir.inputs.push_back({nodes_.reference(node, slot)});
        types.push_back(node.outputs[slot].type);
      }
      heir.op = "IdentityN";
      heir.patches[0].value = graph_.keep_list(types);
    }
    heir.inputs.insert(heir.inputs.end(), controls.begin(), controls.end());
  }

  Graph& graph_;
  Body& body_;
  Selection& selection_;
  DebugNodes nodes_;
  std::multimap<int32_t, Body::Result*> results_;
  int64_t watched_ = 0;
};

// So that a dump has the iterations in their order.
void serialise_loops(Graph& graph) {
  for (Body& body : graph.bodies) {
    for (Node& node : body.nodes) {
      if (!body.unwatchable.empty() || !is_one_of(node.op, {"Enter", "RefEnter", "While", "StatelessWhile"}))
        continue;
      const std::optional<int64_t> iterations = graph.integer_attribute(node, kIterations);
      if (iterations == 1) continue;
      // 0 stands for none, and so for the op's default.
      node.patches = {{kIterations, int64_t{1}}, {kSavedIterations, iterations.value_or(0)}};
      node.is_edited = true;
    }
  }
}

}  // namespace

int64_t instrument(Graph& graph, Selection& selection) {
  int64_t watched = 0;
  for (Body& body : graph.bodies) {
    if (body.unwatchable.empty()) {
      watched += Instrumenter(graph, body, selection).run();
    } else {
      selection.leave_out(std::string(body.unwatchable), std::ssize(body.nodes));
    }
  }
  if (watched > 0) serialise_loops(graph);
  return watched;
}

}  // namespace whynan::graph
