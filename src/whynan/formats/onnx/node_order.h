#pragma once

#include "whynan/graph/graph.h"

namespace whynan::onnx {

// The names of a body's initializers or inputs.
std::vector<std::string_view> initializer_names(const graph::Body& body);
std::vector<std::string_view> input_names(const graph::Body& body);

// What a node's subgraphs read from the graphs around them.
std::vector<std::string_view> captures_of(const graph::Graph& graph, const graph::Node& node);

// Moves each node behind those that it reads, and otherwise keeps the file's order. The graph cannot be
// written afterwards. Throws Error on a cycle.
void sort_nodes(graph::Graph& graph);

}  // namespace whynan::onnx
