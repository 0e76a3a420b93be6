#pragma once

#include "whynan/analysis/post_mortem.h"
#include "whynan/post_mortem/job_folder.h"

namespace whynan::post_mortem {

// What a run's logs say of it.
struct LogStory {
  int64_t losses = 0;
  int64_t last_step = 0;
  std::vector<LoggedEvent> events;  // by step
  std::optional<Finding> finding;   // if they alone show that the run was not healthy
  std::vector<Gap> gaps;
};

LogStory read_logs(const RunFiles& run);

}  // namespace whynan::post_mortem
