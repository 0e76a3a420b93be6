#pragma once

#include "whynan/lineage/ledger.h"
#include "whynan/lineage/op_call.h"

namespace whynan {

// The origin of each non-finite element of one output: that of an input element, or a new birth.
// With `roughly`, each class gets its likeliest origin and no element is looked at.
Labels attribute(const OpCall& call, size_t output, Ledger& ledger, bool roughly);

}  // namespace whynan
