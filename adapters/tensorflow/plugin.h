#pragma once

#include "segments.h"

// TensorFlow calls whynan as the last of its graph optimisers. The probes then change nothing that those did,
// and never reach a saved model.
namespace whynan::tf_adapter {

// Null if the graph is not to be probed. It is called with no lock held.
using Describe = std::optional<Request> (*)(const graph::Body& body);

// Before the plug-in is loaded.
void describe_graphs_with(Describe describe);

}  // namespace whynan::tf_adapter
