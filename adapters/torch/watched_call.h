#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "python_bridge.h"
#include "whynan/capture/c_api.h"

namespace whynan::torch_adapter {

// A key that torch leaves to plug-ins. It is above autograd, so a call sees which nodes its op makes.
inline constexpr c10::DispatchKey kKey = c10::DispatchKey::DeferredInit;

// The dispatcher's fallback for kKey.
void watch_call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack);

void set_active(bool active);

}  // namespace whynan::torch_adapter
