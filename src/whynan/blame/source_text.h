#pragma once

#include "whynan/trace/records.h"

// For the wording of a finding alone: no verdict depends on it, and the source may be missing.
namespace whynan {

// The variable that `op` works on in a line: x in torch.sqrt(x) and x.sqrt(), the divisor in a / x. Empty
// where the line does not make it plain.
std::string operand_name(std::string_view source, std::string_view op);

}  // namespace whynan
