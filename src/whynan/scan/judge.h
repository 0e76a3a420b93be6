#pragma once

#include "whynan/scan/ledger.h"

// Tells damage from what ordinary checkpoints hold.
namespace whynan::scan {

// Why the tensor's infinities are deliberate; empty if they are not, or if it has none or a NaN.
std::string_view excuse_for_infinities(const weights::StoredTensor& tensor, const Health& health);

// These may read the tensor again.
Problem non_finite_problem(const weights::StoredTensor& tensor, const Health& health);
std::optional<Problem> finite_problem(const weights::StoredTensor& tensor, const Health& health);

}  // namespace whynan::scan
