#include "whynan/inspect/v1_order.h"

#include <fmt/core.h>

#include <algorithm>

#include "whynan/base/error.h"

namespace whynan::inspect {
namespace {

struct Dumped {
  int64_t time;
  int64_t run;
};
using Series = std::vector<Dumped>;  // in the order of time, and so of runs

Series::const_iterator start_of_run(const Series& series, int64_t run) {
  return std::partition_point(series.begin(), series.end(), [&](Dumped dumped) { return dumped.run < run; });
}

// The nth result of a run needs the nth input of that run. Returns the first result that came before it.
const Dumped* first_too_early(const Series& results, const Series& inputs, bool only_first_of_run) {
  for (auto result = results.begin(); result != results.end(); ++result) {
    const auto nth = result - start_of_run(results, result->run);
    const auto first_input = start_of_run(inputs, result->run);
    if ((nth > 0 && only_first_of_run) || nth >= inputs.end() - first_input) continue;
    const Dumped& input = first_input[nth];
    if (input.run != result->run || input.time <= result->time) continue;
    // Where runs overlap, it may be the late result of an earlier one, whose input is still unmatched.
    if (first_input - inputs.begin() + nth <= result - results.begin()) return &*result;
  }
  return nullptr;
}

// TensorFlow does not make consumers wait for the debug ops on these.
bool is_loop_entry(const Node& node) {
  return node.op.ends_with("Enter") || node.op.ends_with("NextIteration");
}

// A Merge needs only one of its inputs, and an input that some runs were fed has several sources.
std::vector<Edge> needed_inputs(const NodeGraph& graph, const Node& node) {
  if (node.op.ends_with("Merge")) return {};
  std::map<int, int> sources;
  for (const Edge& edge : node.inputs) ++sources[edge.position];
  std::vector<Edge> needed = node.inputs;
  std::erase_if(needed, [&](const Edge& edge) {
    return edge.position == kControl || sources[edge.position] > 1 || is_loop_entry(graph[edge.from]);
  });
  return needed;
}

void check_device(const NodeGraph& graph, const std::map<Watch, Series>& dumps,
                  const IrregularWatches& irregular, bool has_loops) {
  for (const auto& [watch, results] : dumps) {
    const auto& [node, slot, debug_op] = watch;
    for (const Edge& edge : needed_inputs(graph, graph[node])) {
      const auto end = dumps.upper_bound({edge.from, edge.slot, "\xff"});
      for (auto input = dumps.lower_bound({edge.from, edge.slot, ""}); input != end; ++input) {
        // In a loop, nothing says which turn a muted tensor is from.
        if (has_loops && irregular.muted.contains(input->first)) continue;
        if (const Dumped* early =
                first_too_early(results, input->second, irregular.doubled.contains(watch))) {
          throw Error(fmt::format(
              "the dump's order contradicts its graph: {}:{} was dumped at {}, before its input {}:{}",
              graph[node].name, slot, early->time, graph[edge.from].name, edge.slot));
        }
      }
    }
  }
}

}  // namespace

void check_v1_order(Recording& dump, const IrregularWatches& irregular) {
  const NodeGraph& graph = dump.wired_graph();
  std::map<std::string_view, std::map<Watch, Series>> devices;
  dump.stream(
      [&](const Entry& entry) {
        devices[entry.device][{entry.node, entry.slot, std::string(entry.debug_op)}].push_back(
            {entry.time.value_or(0), entry.run.value_or(-1)});
        return Want::kSkip;
      },
      {});
  bool has_loops = false;
  for (NodeId id = 0; id < graph.size(); ++id) has_loops = has_loops || is_loop_entry(graph[id]);
  for (const auto& [device, dumps] : devices) check_device(graph, dumps, irregular, has_loops);
}

}  // namespace whynan::inspect
