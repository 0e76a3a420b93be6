#pragma once

#include <cstdint>

#include "fuzz/input.h"

namespace whynan::fuzz {

// Changes a part, or one field deep in it if it is a protobuf message. Blind changes to such a message
// mostly break its lengths, and so never get past the parser.
void mutate(Input& input, uint32_t seed);

}  // namespace whynan::fuzz
