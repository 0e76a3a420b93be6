#pragma once

#include <cstddef>

namespace whynan::torch_adapter {

// See WhynanCall::spell. `context` is a RerunContext.
const char* spell_call(void* context);

}  // namespace whynan::torch_adapter
