#pragma once

#include "whynan/trace/records.h"

// What the user's own words say. Only ever a hint: the source may be missing.
namespace whynan {

// The variable that `op` works on in a line: x in torch.sqrt(x) and x.sqrt(), the divisor in a / x. Empty
// where the line does not make it plain.
std::string operand_name(std::string_view source, std::string_view op);

// Whether the user's line, or those just after it, ask if a value is NaN or infinite.
bool tests_non_finite(const Stack& stack);
// Whether they leave such values out, as nanmean does.
bool skips_non_finite(const Stack& stack);
// Whether they pick elements by such a test, as `x[~isnan(x)]` does.
bool filters_non_finite(const Stack& stack);
// Whether they deal with such values in any way.
bool handles_non_finite(const Stack& stack);

}  // namespace whynan
