#pragma once

namespace whynan::cpu {

// The cores that this process could run on when first asked.
int usable_cores();

// A ParallelFor on whynan's own threads, which sleep between calls and are started anew after a fork. The
// caller works too, and does all the work while the threads are serving another caller. Tasks must not throw.
void parallel_for(int count, void (*task)(void* context, int index), void* context);

}  // namespace whynan::cpu
