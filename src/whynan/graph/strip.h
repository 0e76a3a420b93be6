#pragma once

#include "whynan/graph/selection.h"

// Taking debugging out of a TensorFlow graph.
namespace whynan::graph {

struct Change {
  std::string node;
  std::string_view from;
  std::string_view to;  // empty if it was removed
};

// Undoes either kind of `instrument`, and returns the number of nodes removed.
int64_t remove_debug_nodes(Graph& graph);
[[nodiscard]] bool has_debug_nodes(const Graph& graph);

// Assert and PrintV2 become NoOp; CheckNumerics, its V2 and Print become Identity. With `prune`, whose graph
// must know its ops, the stateless nodes that only they needed go too, if they pass that filter.
std::vector<Change> strip_checks(Graph& graph, Filter* prune);

}  // namespace whynan::graph
