#pragma once

#include <set>

#include "site.h"
#include "whynan/graph/graph.h"

namespace whynan::tf_adapter {

inline constexpr const char* kProbeOp = "WhynanProbe";

// What one probe node does. It takes the operands of a run of ops, since a node for each would cost more than
// a small op does.
struct Probe {
  struct Step {
    OpSite site;
    std::vector<int32_t> inputs;  // among the probe's own
    std::vector<int32_t> outputs;
    std::vector<int32_t> variables_after;  // of a compiled call, whose `inputs` have them as they were before
  };

  std::vector<Step> steps;
  std::vector<graph::Type> types;  // of its inputs
  bool is_in_loop = false;
};

// What the program says about an optimised graph.
struct Request {
  std::vector<OpSite> sites;  // one for each node
  std::string host;           // the start of the names of this process's devices
  // A session runs only what its fetches and targets need, and nothing that leads only to a fed node.
  std::set<std::string, std::less<>> ends;
  std::set<std::string, std::less<>> fed;
};

// Adds the probes to the main body. `enrol` gives each the number that its node is to carry.
void add_probes(graph::Graph& graph, const Request& request, int64_t (*enrol)(Probe probe));

}  // namespace whynan::tf_adapter
