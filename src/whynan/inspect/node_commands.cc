#include <fmt/core.h>

#include <algorithm>

#include "whynan/blame/phrases.h"
#include "whynan/formats/tensorflow/graph_def.h"
#include "whynan/inspect/commands.h"

namespace whynan::inspect {
namespace {

using fmt::format;

// A tensor's name stands for its node, and its number for its node at its step.
std::pair<NodeId, std::optional<int64_t>> node_and_step(Recording& recording, const Request& request) {
  std::pair found(kUnrecorded, request.selection.step);
  if (request.subject.starts_with('#')) {
    read_tensor(recording, number_named(request.subject), [&](const Entry& entry, const Contents&) {
      found = {entry.node, found.second ? found.second : entry.step};
    });
  } else {
    found.first = recording.graph().find(tf::parse_tensor_name(request.subject).node);
  }
  return found;
}

std::string title_of(const Node& node) {
  std::string title = node.name;
  if (!node.name.ends_with(node.op)) title += format("  [{}]", node.op);
  if (const std::string where = place_of(node); !where.empty()) title += "  " + where;
  return title;
}

// An input is one tensor, and a consumer is all that it gave.
Tallies::key_type tallied_for(const Link& link, Direction direction) {
  return {link.node, direction == Direction::kInputs && !link.control ? link.slot : kAnySlot};
}

class Tree {
 public:
  Tree(const NodeGraph& graph, NodeId root, Direction direction, const Request& request, Tallies& tallies)
      : graph_(graph),
        direction_(direction),
        links_(graph.tree(root, direction, request.depth, request.control)) {
    const int64_t total = std::ssize(links_);
    if (!request.has_room_for(total)) {
      links_.resize(request.limit);
      last_line_ = count_of_listing(request, total, "row");
    }
    if (total == 0)
      last_line_ = direction == Direction::kInputs ? "  no input was recorded" : "  no consumer was recorded";
    for (const Link& link : links_) tallies.try_emplace(tallied_for(link, direction));
  }

  void print(const Tallies& tallies, Page& page) const {
    for (const Link& link : links_) {
      page.add(std::string(2 * static_cast<size_t>(link.depth), ' '));
      if (link.node == kUnrecorded) {
        page.line("(a value that no recorded op made)");
        continue;
      }
      const Node& node = graph_[link.node];
      const bool is_input = direction_ == Direction::kInputs && !link.control;
      page.add(link.control ? "^" : "").add(node.name).add(is_input ? format(":{}", link.slot) : "");
      page.add(title_of(node).substr(node.name.size()));
      if (!is_input && link.slot > 0) page.add(format("  reads :{}", link.slot));
      const Tally& tally = tallies.at(tallied_for(link, direction_));
      page.add("  ").add(tally.text(), tally.bad > 0);
      page.line(link.repeated ? "  (expanded elsewhere)" : link.cut ? "  ..." : "");
    }
    if (!last_line_.empty()) page.line(last_line_);
  }

 private:
  const NodeGraph& graph_;
  Direction direction_;
  std::vector<Link> links_;
  std::string last_line_;
};

void print_tree(Recording& recording, const Request& request, Direction direction, Page& page) {
  const auto [root, step] = node_and_step(recording, request);
  const NodeGraph& graph = recording.wired_graph();
  Tallies tallies;
  const Tally& own = tallies[{root, kAnySlot}];
  const Tree tree(graph, root, direction, request, tallies);
  fill_tallies(recording, step, tallies);
  page.add(title_of(graph[root]) + "  ").add(own.text(), own.bad > 0).end_line();
  tree.print(tallies, page);
}

}  // namespace

std::string count_of_listing(const Request& request, int64_t total, std::string_view noun) {
  if (request.has_room_for(total)) return counted(total, noun);
  return format("{} of {} shown; --limit 0 shows all", grouped(request.limit), counted(total, noun));
}

std::string place_of(const Node& node) {
  return node.stack != nullptr && !node.stack->frames.empty() ? place(*node.stack) : "";
}

void overview(Recording& recording, const Request&, Page& page) {
  Tally tally;
  std::optional<std::pair<int64_t, int64_t>> steps;
  recording.stream([](const Entry&) { return Want::kRead; },
                   [&](const Entry& entry, const Contents& contents) {
                     tally.add(entry, contents.summary);
                     if (!entry.step) return;
                     const auto [first, last] = steps.value_or(std::pair(*entry.step, *entry.step));
                     steps = {std::min(first, *entry.step), std::max(last, *entry.step)};
                   });
  const std::string_view kind = recording.kind();
  page.add(kind == "trace" ? "a whynan trace" : format("a tfdbg v{} dump", kind.back()));
  page.add(
      format(" of {} and {}", counted(recording.graph().size(), "node"), counted(tally.records, "tensor")));
  if (steps && steps->first == steps->second) page.add(format(", at step {}", steps->first));
  if (steps && steps->first != steps->second)
    page.add(format(", steps {} to {}", steps->first, steps->second));
  page.end_line();
  if (tally.records > 0) page.add(tally.text(), tally.bad > 0).end_line();
}

void list_nodes(Recording& recording, const Request& request, Page& page) {
  const Pattern names(request.selection.name_pattern);
  const Pattern ops(request.selection.op_pattern);
  Table table(page, {"op", "source", "node"});
  int64_t found = 0;
  for (NodeId id = 0; id < recording.graph().size(); ++id) {
    const Node& node = recording.graph()[id];
    if (names.matches(node.name) && ops.matches(node.op) && request.has_room_for(++found))
      table.add({node.op, place_of(node), node.name});
  }
  table.flush();
  page.line(count_of_listing(request, found, "node"));
}

void node_info(Recording& recording, const Request& request, Page& page) {
  const auto [id, step] = node_and_step(recording, request);
  const NodeGraph& graph = recording.wired_graph();
  Request nearest = request;
  nearest.control = true;
  Tallies tallies;
  const Tally& own = tallies[{id, kAnySlot}];
  const Tree inputs(graph, id, Direction::kInputs, nearest, tallies);
  const Tree consumers(graph, id, Direction::kConsumers, nearest, tallies);
  fill_tallies(recording, step, tallies);
  const Node& node = graph[id];
  page.line(title_of(node) + "  " + node.device);
  page.line("outputs");
  page.add("  ").add(own.text(), own.bad > 0).end_line();
  page.line("inputs");
  inputs.print(tallies, page);
  page.line("consumers");
  consumers.print(tallies, page);
  if (node.stack == nullptr || node.stack->frames.empty()) return;
  page.line("stack, innermost first");
  for (const Frame& frame : node.stack->frames)
    page.line(format("  {}:{} in {}  {}", frame.file, frame.line, frame.function, frame.source));
}

void list_inputs(Recording& recording, const Request& request, Page& page) {
  print_tree(recording, request, Direction::kInputs, page);
}

void list_outputs(Recording& recording, const Request& request, Page& page) {
  print_tree(recording, request, Direction::kConsumers, page);
}

}  // namespace whynan::inspect
