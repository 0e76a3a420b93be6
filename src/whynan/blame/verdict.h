#pragma once

#include "whynan/blame/report.h"
#include "whynan/trace/reader.h"

namespace whynan {

struct AnalysisOptions {
  uint64_t since = 0;  // leaves out the sinks before this sequence number
  bool live = false;   // see Judge
  // The trace is meant to be the whole job's, and not one machine's part: a missing rank leaves it unchecked.
  bool has_all_machines = false;
};

// Received values are traced to their births in `trace` itself. Events are read only to see whether
// magnitudes grew before a fault; damage to them is added to `trace`.
Report analyse(Trace& trace, const AnalysisOptions& options = {});

// The faults of a running process that nothing can excuse any more. It has had its chance to skip the steps
// of the sinks up to the sequence number `settled`.
std::vector<Finding> settled_faults(Journal journal, uint64_t settled);

}  // namespace whynan
