#pragma once

#include "whynan/analysis/report.h"

namespace whynan {

// Strict JSON: non-finite numbers are strings, and bytes that are not UTF-8 become U+FFFD.
std::string to_json(const Report& report);

}  // namespace whynan
