#pragma once

#include "arguments.h"

namespace whynan::torch_adapter {

// Tells the recorder of a c10d op that is about to start. Once it has, its tensors are not ours to read.
void announce_collective(const Arguments& arguments);

}  // namespace whynan::torch_adapter
