#include "liveness.h"

#include <algorithm>
#include <map>
#include <queue>
#include <set>

#include "whynan/formats/tf_graph/attributes.h"

namespace whynan::tf_adapter {
namespace {

using graph::Node;

bool is(const Node& node, std::string_view op) {
  return node.op == op || (node.op.starts_with("Ref") && node.op.substr(3) == op);
}

// A context is the set of conditions under which its nodes run.
class Contexts {
 public:
  using Condition = std::tuple<std::string_view, std::string_view, int32_t>;

  Contexts() { number({}); }

  int32_t of(const Condition& condition) {
    return number({conditions_.try_emplace(condition, conditions_.size()).first->second});
  }

  int32_t both(int32_t first, int32_t second) {
    if (first == second || second == 0) return first;
    const auto [known, is_new] = joined_.try_emplace({first, second});
    if (!is_new) return known->second;
    std::set<size_t> all = *sets_[first];
    all.insert(sets_[second]->begin(), sets_[second]->end());
    return known->second = number(std::move(all));
  }

 private:
  int32_t number(std::set<size_t> conditions) {
    const auto [known, is_new] = numbers_.try_emplace(std::move(conditions), sets_.size());
    if (is_new) sets_.push_back(&known->first);
    return known->second;
  }

  std::map<Condition, size_t> conditions_;
  std::map<std::set<size_t>, int32_t> numbers_;
  std::vector<const std::set<size_t>*> sets_;
  std::map<std::pair<int32_t, int32_t>, int32_t> joined_;
};

}  // namespace

bool is_boundary(const Node& node) {
  return is(node, "Enter") || is(node, "Exit") || is(node, "NextIteration") || is(node, "Merge") ||
         node.op == "ControlTrigger";
}

std::vector<int32_t> running_order(const graph::Body& body, std::span<const int64_t> priority) {
  const graph::Consumers consumers(body);
  std::vector<int32_t> waiting(body.nodes.size());
  std::priority_queue<std::pair<int64_t, int32_t>> ready;
  for (int32_t index = 0; index < std::ssize(body.nodes); ++index) {
    for (const graph::Input& input : body.nodes[index].inputs)
      waiting[index] += is(body.nodes[input.node], "NextIteration") ? 0 : 1;
    if (waiting[index] == 0) ready.emplace(-priority[index], index);
  }
  std::vector<int32_t> order;
  while (!ready.empty()) {
    const int32_t index = order.emplace_back(ready.top().second);
    ready.pop();
    if (is(body.nodes[index], "NextIteration")) continue;
    for (const graph::Consumers::Use use : consumers.of(index)) {
      if (--waiting[use.node] == 0) ready.emplace(-priority[use.node], use.node);
    }
  }
  if (order.size() != body.nodes.size()) throw Error("the graph has a cycle");
  return order;
}

std::vector<Liveness> liveness_of(const graph::Body& body, std::span<const int32_t> order) {
  Contexts contexts;
  std::vector<Liveness> all(body.nodes.size());
  std::vector<std::string_view> frames(body.nodes.size());
  std::map<std::string_view, std::string_view> outer_frames;
  for (const int32_t index : order) {
    const Node& node = body.nodes[index];
    Liveness& own = all[index];
    bool is_loop_head = false;
    for (const graph::Input& input : node.inputs) {
      const Node& source = body.nodes[input.node];
      if (is(source, "NextIteration")) {
        is_loop_head = true;
        continue;
      }
      own = {contexts.both(own.context, all[input.node].context), all[input.node].loop_depth};
      frames[index] = frames[input.node];
      if (!input.is_control() && (is(source, "Switch") || source.op == "_SwitchN"))
        own.context = contexts.both(own.context, contexts.of({"branch", source.inputs[1].text, input.slot}));
    }
    if (is(node, "Enter")) {
      const std::string_view frame =
          wire::payload_of(tf::attribute_of(node.bytes, "frame_name").value_or(""), 2);
      outer_frames[frame] = frames[index];
      frames[index] = frame;
      own = {contexts.of({"frame", frame, 0}), own.loop_depth + 1};
    } else if (is(node, "Exit")) {
      own = {contexts.of({"exit", frames[index], 0}), own.loop_depth - 1};
      frames[index] = outer_frames[frames[index]];
    } else if (is_loop_head) {
      own.context = contexts.of({"frame", frames[index], 0});
    } else if (is(node, "Merge") || node.op == "ControlTrigger") {
      own.context = contexts.of({"merge", node.name, 0});
    }
  }
  return all;
}

}  // namespace whynan::tf_adapter
