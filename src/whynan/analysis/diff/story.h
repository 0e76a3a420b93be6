#pragma once

#include "whynan/analysis/diff/flow.h"

namespace whynan::diff {

// "mul at train.py:12"
std::string named(const RanOp& op);

// The fields that say where an op ran.
Finding finding_at(const RanOp& op);

// Names the op to blame for a parting, and says what each run had there.
Finding tell(const Parting& parting);

// The cause of a difference that another rank sent.
inline constexpr std::string_view kReceivedCause = "received-difference";

}  // namespace whynan::diff
