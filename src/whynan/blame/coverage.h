#pragma once

#include "whynan/blame/verdict.h"

namespace whynan {

Roll call_roll(const Trace& trace);

// Adds how much of the run was watched, and how it ended. The report has its roll already.
void add_coverage(const Trace& trace, const AnalysisOptions& options, Report& report);

}  // namespace whynan
