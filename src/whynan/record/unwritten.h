#pragma once

#include "whynan/lineage/unwritten_memory.h"

namespace whynan {

// The recorder's own, for use under its lock.
UnwrittenMemory& unwritten_memory();

}  // namespace whynan
