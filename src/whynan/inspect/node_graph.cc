#include "whynan/inspect/node_graph.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "whynan/base/error.h"

namespace whynan::inspect {

NodeId NodeGraph::named(std::string_view name) {
  if (const auto known = ids_.find(name); known != ids_.end()) return known->second;
  const NodeId id = size();
  ids_.emplace(nodes_.emplace_back(Node{std::string(name)}).name, id);
  return id;
}

NodeId NodeGraph::add(const std::string& name, std::string op, const Stack* stack) {
  std::string unique = name;
  while (ids_.contains(unique)) unique = fmt::format("{}_{}", name, ++suffixes_[name]);
  const NodeId id = named(unique);
  nodes_[id].op = std::move(op);
  nodes_[id].stack = stack;
  return id;
}

void NodeGraph::connect(const Edge& edge) {
  if (!edges_.insert(edge).second) return;
  nodes_[edge.to].inputs.push_back(edge);
  if (edge.from != kUnrecorded) nodes_[edge.from].consumers.push_back(edge);
}

NodeId NodeGraph::find(std::string_view name) const {
  if (const auto known = ids_.find(name); known != ids_.end()) return known->second;
  const std::string end = fmt::format("/{}", name);
  std::vector<NodeId> found;
  for (NodeId id = 0; id < size(); ++id) {
    if (nodes_[id].name.ends_with(end)) found.push_back(id);
  }
  if (found.empty()) throw Error(fmt::format("no node is named \"{}\"", name));
  if (found.size() == 1) return found[0];
  throw Error(fmt::format("the names of {} nodes end in \"{}\", such as {} and {}; give more of it",
                          found.size(), name, nodes_[found[0]].name, nodes_[found[1]].name));
}

std::vector<Link> NodeGraph::neighbours(NodeId id, Direction direction, bool control) const {
  const bool upstream = direction == Direction::kInputs;
  std::vector<Edge> edges = upstream ? nodes_[id].inputs : nodes_[id].consumers;
  const auto place = [&](const Edge& edge) {
    return std::pair(edge.position == kControl, upstream ? edge.position : edge.slot);
  };
  std::stable_sort(edges.begin(), edges.end(),
                   [&](const Edge& a, const Edge& b) { return place(a) < place(b); });
  std::vector<Link> links;
  std::set<std::tuple<NodeId, int, bool>> listed;
  for (const Edge& edge : edges) {
    const Link link{upstream ? edge.from : edge.to, edge.slot, edge.position == kControl};
    if ((control || !link.control) && listed.emplace(link.node, link.slot, link.control).second)
      links.push_back(link);
  }
  return links;
}

std::vector<Link> NodeGraph::tree(NodeId root, Direction direction, int depth, bool control) const {
  // Breadth first, or a node met on a long way round would be cut off where a short way has room for it.
  std::unordered_map<NodeId, std::vector<Link>> branches{{root, {}}};
  for (std::deque<Link> queue{{.node = root, .depth = 0}}; !queue.empty(); queue.pop_front()) {
    const Link parent = queue.front();
    for (Link& link : branches[parent.node] = neighbours(parent.node, direction, control)) {
      link.depth = parent.depth + 1;
      if (link.node == kUnrecorded) continue;
      link.repeated = !branches.try_emplace(link.node).second;
      if (link.repeated) continue;
      if (link.depth < depth) queue.push_back(link);
      link.cut = link.depth >= depth && !neighbours(link.node, direction, control).empty();
    }
  }
  std::vector<Link> rows;
  for (std::vector<Link> pending(branches[root].rbegin(), branches[root].rend()); !pending.empty();) {
    Link& row = rows.emplace_back(pending.back());
    pending.pop_back();
    const std::vector<Link>& below = branches[row.node];
    if (!row.repeated) pending.insert(pending.end(), below.rbegin(), below.rend());
    row.repeated = row.repeated && !below.empty();
  }
  return rows;
}

}  // namespace whynan::inspect
