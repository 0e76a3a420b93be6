#pragma once

#include "whynan/trace/reader.h"

namespace whynan {

// Rewrites each journal as if the values that it received had been born in it: the sender's birth takes the
// place of the arrival, with its sites, and each sink gets the whole path. So no rule of blame needs to know
// of ranks. Only with `is_complete` may a value that nobody sent be blamed on the collective itself.
void join_exchanges(Trace& trace, bool is_complete);

}  // namespace whynan
