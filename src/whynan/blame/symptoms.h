#pragma once

#include "whynan/blame/report.h"
#include "whynan/blame/verdict.h"

namespace whynan {

// Adds the findings on training that stayed finite. It comes after all others, and puts each in its place.
void add_symptoms(Trace& trace, const AnalysisOptions& options, std::vector<Finding>& findings);

// Empty for a kind that this release does not know.
std::optional<Finding> finding_of(const Journal& journal, const Symptom& symptom);

}  // namespace whynan
