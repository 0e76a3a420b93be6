#pragma once

namespace whynan::torch_adapter {

// Puts a kernel on kKey for every op, for the life of the process.
void register_kernels();

void set_active(bool active);

// See ThreadState.
bool& is_thread_only_shadowed();

}  // namespace whynan::torch_adapter
