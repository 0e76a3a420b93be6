#pragma once

#include "whynan/graph/graph.h"

// TensorFlow runs a loop or a cond as plain nodes, of which some are dead in any one pass.
namespace whynan::tf_adapter {

// Whether a value enters or leaves a loop's frame, or a cond's branch, by this node.
bool is_boundary(const graph::Node& node);

// Each node after its inputs, but for a loop's back edges, and otherwise by rising `priority`.
std::vector<int32_t> running_order(const graph::Body& body, std::span<const int64_t> priority);

struct Liveness {
  // Nodes with the same number are in the same frame, and are all run or all dead.
  int32_t context = 0;
  int32_t loop_depth = 0;
};

std::vector<Liveness> liveness_of(const graph::Body& body, std::span<const int32_t> order);

}  // namespace whynan::tf_adapter
