#pragma once

#include "whynan/blame/report.h"

namespace whynan {

struct SavedCheckpoint {
  enum State : uint8_t { kFinite, kNonFinite, kUnread };

  std::string path;
  std::optional<int64_t> step;
  State state = kFinite;
  int64_t tensors = 0;
  int64_t bad_tensors = 0;
  std::string trouble;  // why it was not read whole
};

// A tensor whose largest magnitude grew between two checkpoints.
struct Drift {
  std::string name;
  std::string first;
  std::string last;
  double from = 0;
  double to = 0;
};

struct LoggedEvent {
  enum Kind : uint8_t { kJump, kRise, kNonFinite };

  Kind kind = kJump;
  std::string tag;
  int64_t step = 0;
  std::optional<double> usual;
  double value = 0;
  bool lasts = false;  // the curve did not come back
  std::string text;    // all that in words
};

// What a job's checkpoints and logs show.
struct PostMortem {
  std::vector<SavedCheckpoint> checkpoints;  // in step order; those with no number come last
  std::string last_good;
  std::string first_bad;
  std::string resume_from;    // before `last_good`, if the trouble had begun by then
  std::string resume;         // how, in words
  std::vector<Drift> drifts;  // the greatest first
  std::vector<LoggedEvent> events;
  std::vector<std::pair<std::string, Verdict>> other_runs;  // in the same folder
};

}  // namespace whynan
