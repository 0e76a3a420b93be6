#pragma once

#include <set>

#include "whynan/base/pieces.h"
#include "whynan/graph/selection.h"

// An ONNX ModelProto as a Graph, which points into it. All of these throw Error.
namespace whynan::onnx {

inline constexpr std::string_view kHealthSuffix = "/_whynan/health";

// The main graph is the first body. `data_files` gets the locations of its external data.
// ONNX Runtime also takes nodes that come before their inputs, which `in_any_order` allows.
graph::Graph read_model(std::string_view model, std::set<std::string>& data_files, bool in_any_order = false);
// `graph` must have been read from `original`.
void write_model(std::string_view original, const graph::Graph& graph, Pieces& out);

// From a TensorProto.DataType.
DType dtype_of(int64_t code);
graph::Type type_of(int64_t code);
// Finds the element type of each output, as far as the file or the op tells it.
void infer_types(graph::Graph& graph);

// Gives the main graph an output of four counts for each watched tensor, and returns their number.
int64_t add_health_outputs(graph::Graph& graph, graph::Selection& selection);
// Returns the number of nodes removed.
int64_t remove_health_outputs(graph::Graph& graph);

}  // namespace whynan::onnx
