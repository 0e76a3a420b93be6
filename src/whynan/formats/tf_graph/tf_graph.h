#pragma once

#include "whynan/base/pieces.h"
#include "whynan/graph/selection.h"

// TensorFlow's GraphDef and SavedModel messages as a Graph, which points into them. All of these throw Error.
namespace whynan::tf {

graph::Graph read_graph_def(std::string_view graph_def);
graph::Graph read_saved_model(std::string_view saved_model);

// `graph` must have been read from `original`.
void write_graph_def(std::string_view original, const graph::Graph& graph, Pieces& out);
void write_saved_model(std::string_view original, const graph::Graph& graph, Pieces& out);

// A GraphDef does not say what an op's outputs are. This finds them in serialized OpLists, and in the graph's
// own functions. Returns whether every node's are now known.
bool learn_ops(graph::Graph& graph, std::span<const std::string_view> op_lists);
std::vector<std::string_view> op_lists_of(std::string_view saved_model);

struct TensorWatch {
  graph::Watch watch;  // with no ops
  std::vector<std::string> specs;
};
std::vector<TensorWatch> read_debug_options(std::string_view debug_options);

}  // namespace whynan::tf
