#pragma once

#include "probe.h"

namespace whynan::tf_adapter {

// For a compiled call. It is called with no lock held, and does not throw.
using CheckCall = void (*)(const OpSite& site, std::span<Value> inputs, std::span<Value> outputs);

// Registers the probe op and its kernel. Throws Error.
void register_probe(CheckCall check_call);

// Returns the number by which a node names the probe.
int64_t enrol(Probe probe);

}  // namespace whynan::tf_adapter
