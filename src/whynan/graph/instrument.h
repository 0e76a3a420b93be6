#pragma once

#include "whynan/graph/selection.h"

// Debug nodes in a TensorFlow graph whose types are known.
namespace whynan::graph {

// Where the original of a node is kept, once another has taken its name.
inline constexpr std::string_view kSourceSuffix = "/_whynan/source";
inline constexpr std::string_view kIterations = "parallel_iterations";
inline constexpr std::string_view kSavedIterations = "_whynan_parallel_iterations";

// Both return the number of tensors watched, and throw Error.

// So that stock TensorFlow loads the graph and dumps them.
int64_t instrument(Graph& graph, Selection& selection);

// As TensorFlow's runtime does to a partition, with its names, which it does not let a file have.
int64_t instrument_as_runtime(Graph& graph, Selection& selection);

}  // namespace whynan::graph
