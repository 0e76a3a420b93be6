#pragma once

#include "probes.h"

// TensorFlow calls whynan as the last of its graph optimisers. The probes then change nothing that those did,
// and never reach a saved model.
namespace whynan::tf_adapter {

// What only Python can do. Both are called with no lock held, and neither throws.
struct Host {
  // Null if the graph is not to be probed.
  std::optional<Request> (*describe)(const graph::Body& body) = nullptr;
  // A compiled call has given a non-finite value.
  void (*replay)(const OpSite& site, std::span<Value> inputs, std::span<Value> outputs) = nullptr;
};

// Registers the probe op. Throws Error.
void register_probe(Host host);

}  // namespace whynan::tf_adapter
