#pragma once

#include "whynan/trace/reader.h"

namespace whynan {

// Parameters that should be alike on all ranks, and have parted.
struct ReplicaDrift {
  const Journal* journal = nullptr;  // of the first rank that differs from the lowest
  Symptom symptom;
  std::vector<int64_t> ranks;     // all that do
  bool shares_gradients = false;  // so something else has set the weights apart
};

std::optional<ReplicaDrift> find_drift(const Trace& trace);

}  // namespace whynan
