#pragma once

#include "whynan/blame/report.h"
#include "whynan/trace/reader.h"

// Early warnings as findings, and findings as the one line that is printed while the program runs.
namespace whynan {

// It has no birth and no path. An alert of a kind that a later release added gives nothing.
std::optional<Finding> finding_of(const Journal& journal, const Alert& alert);

// Adds one warning for each kind of alert, unless `findings` holds the fault that it foretold.
void add_alerts(const Trace& trace, uint64_t since, std::vector<Finding>& findings);

// The growth that an alert expected to overflow at about `step`.
std::optional<Growth> foretold_growth(const Journal& journal, int64_t step);

std::string live_line(const Finding& finding, const Process& process);

}  // namespace whynan
