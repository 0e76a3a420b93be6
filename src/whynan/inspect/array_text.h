#pragma once

#include "whynan/inspect/page.h"
#include "whynan/inspect/slice.h"

namespace whynan::inspect {

// In nested brackets, with each non-finite element between asterisks. Unless `whole`, a long one is abridged.
void print_array(Page& page, const Slice& slice, bool whole);

// Where the first few non-finite elements are in the whole tensor, since abridging may hide them.
std::string bad_elements_text(const Slice& slice);

}  // namespace whynan::inspect
