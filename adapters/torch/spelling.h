#pragma once

#include <cstddef>

namespace whynan::torch_adapter {

// WhynanCall::spell, for a RerunContext; whynan/capture/exhibit.h gives the form.
const char* spell_call(void* context);

}  // namespace whynan::torch_adapter
