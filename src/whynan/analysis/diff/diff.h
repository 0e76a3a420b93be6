#pragma once

#include "whynan/blame/report.h"
#include "whynan/trace/reader.h"

namespace whynan {

struct DiffTolerance {
  std::optional<double> relative;  // to a tensor's largest magnitude; by default it follows from the types
  double absolute = 0;
};

// Where two runs first part. The events are streamed, and damage to them is added to their trace.
Report diff_traces(Trace& a, Trace& b, const DiffTolerance& tolerance = {});

}  // namespace whynan
