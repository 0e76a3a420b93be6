#pragma once

#include "whynan/blame/report.h"

namespace whynan {

// Strict JSON: non-finite numbers are strings, and bytes that are not UTF-8 become U+FFFD.
std::string to_json(const Report& report);
// Whether the text is such a report, of any release.
bool is_json_report(std::string_view text);

}  // namespace whynan
