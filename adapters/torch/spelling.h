#pragma once

#include <cstddef>

namespace whynan::torch_adapter {

// WhynanCall::to_python, for a RerunContext; whynan/record/repro/repro_case.h gives the form.
const char* call_as_python(void* context);

}  // namespace whynan::torch_adapter
