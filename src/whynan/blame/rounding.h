#pragma once

#include "whynan/blame/report.h"
#include "whynan/trace/reader.h"

namespace whynan {

// Adds a finding for each line whose rounding has spoilt a value, and the errors by module.
void add_roundings(const Trace& trace, uint64_t since, Report& report);

// On the way to the value that was furthest off.
std::vector<ModuleError> module_errors(const Trace& trace);

// A module's path, or the line of a site that is in none.
std::string module_name(const Journal& journal, uint32_t site);

}  // namespace whynan
