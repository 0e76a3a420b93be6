#pragma once

#include "whynan/lineage/op_call.h"

namespace whynan {

// The tensor, the index and the count of a birth; not yet its kind.
Birth describe_birth(const Operand& tensor, const Health& health, ValueClass kind, size_t position);

// Why an op's output is non-finite at `position`, where no computed non-finite input explains it.
LiveBirth examine_birth(const OpCall& call, size_t output, ValueClass kind, size_t position);

// Whether an input value is one that this op should have coped with, so that the op is to blame for its NaN.
bool is_blameless(const OpTraits& op, const Origin& origin);

}  // namespace whynan
