#pragma once

#include <set>

#include "whynan/inspect/recording.h"

namespace whynan::inspect {

// A node, a slot and a debug op.
using Watch = std::tuple<NodeId, int, std::string>;

// Watches that do not leave exactly one file each time that their node runs.
struct IrregularWatches {
  std::set<Watch> muted;
  std::set<Watch> doubled;
};

// Throws Error if a v1 dump has a tensor from before one of the inputs that it was computed from.
void check_v1_order(Recording& dump, const IrregularWatches& irregular);

}  // namespace whynan::inspect
