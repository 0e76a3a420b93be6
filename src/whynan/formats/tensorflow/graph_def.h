#pragma once

#include <limits>
#include <string>
#include <vector>

namespace whynan::tf {

// An output of a node, as "node" or "node:slot" names it.
struct TensorName {
  std::string node;
  int slot = 0;
};
// Throws std::invalid_argument if there is no node, or a slot that is not a number.
TensorName parse_tensor_name(std::string_view name);

// The wiring of one NodeDef.
struct NodeOutline {
  std::string name;
  std::string op;
  std::vector<std::string> inputs;  // a control input starts with ^
  // The attributes of these names.
  std::string tensor_name;  // what a debug op watches, or what a _Send and its _Recv share
  float lower_bound = -std::numeric_limits<float>::infinity();
  float upper_bound = std::numeric_limits<float>::infinity();
  bool mute_if_healthy = false;
};
// Throws Error.
std::vector<NodeOutline> outline_of(std::string_view graph_def);

}  // namespace whynan::tf
