#pragma once

#include "probe.h"
#include "segments.h"

namespace whynan::tf_adapter {

// Adds probes to the main body, beside its nodes, whose data edges stay as they are. `enrol` gives each the
// number that its node is to carry. `versions` is that field of the GraphDef.
void add_probes(graph::Graph& graph, Request request, std::string_view versions,
                int64_t (*enrol)(Probe probe));

}  // namespace whynan::tf_adapter
