#pragma once

#include "whynan/blame/report.h"

namespace whynan::cli {

// Compares two traces or dumps, or two weight files. A tolerance that is not given follows from the types.
// Throws Error for anything else, and for one of each.
Report diff_report(const std::string& a, const std::string& b, std::optional<double> rtol = {},
                   std::optional<double> atol = {});

}  // namespace whynan::cli
