#pragma once

#include "site.h"
#include "whynan/graph/graph.h"

namespace whynan::tf_adapter {

inline constexpr const char* kProbeOp = "WhynanProbe";

// What one probe node does, for a run of ops. To hold all their tensors would cost more than small ops do,
// and keep TensorFlow from working in place. So it holds what they read from outside, and checks what could
// do harm. If that is not finite, it computes the rest again.
struct Probe {
  static constexpr int32_t kNone = -1;

  struct Tensor {
    graph::Type type;
    int32_t input = kNone;  // of the probe's node, if it is held
    bool is_checked = false;
    // If it is not held: where `graph` gives it, and the tensor whose memory it shares.
    int32_t node = 0;
    int32_t slot = 0;
    int32_t alias_of = kNone;
    // If it is held as a copy, whose address means nothing: what stands for its address in each probe of the
    // graph, or 0 if it is known only by its content.
    std::optional<uintptr_t> home;
    bool is_lost = false;  // it holds no floats, and goes where a copy cannot be followed
  };

  struct Step {
    OpSite site;
    std::vector<int32_t> inputs;  // among `tensors`
    std::vector<int32_t> outputs;
    std::vector<int32_t> variables_after;  // of a compiled call, whose `inputs` have them as they were before
    // Of a sum on a device: the edit that reads its variable back, which only a huge term makes worth a run.
    std::optional<size_t> late_read;
  };

  static std::string name_of_node(int32_t node) { return "node_" + std::to_string(node); }
  static std::string name_of_input(int32_t input) { return "input_" + std::to_string(input); }

  std::vector<Tensor> tensors;
  std::vector<Step> steps;
  std::string graph;  // a GraphDef of the ops that are not held, with a placeholder for each input
  bool is_in_loop = false;
  bool meets_copies = false;  // its graph has ops on a device
};

}  // namespace whynan::tf_adapter
