#pragma once

#include "whynan/blame/report.h"

namespace whynan {

// One page that needs no network. It quotes the source files that still have their recorded lines.
std::string to_html(const Report& report);
// Whether the text is such a page, of any release.
bool is_html_report(std::string_view text);

// The page before and after its data. CMake makes these from the files in page/.
extern const std::string_view kPageStart;
extern const std::string_view kPageEnd;

}  // namespace whynan
