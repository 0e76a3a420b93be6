#pragma once

#include <chrono>
#include <set>

#include "whynan/record/recorder.h"

namespace whynan {

// Gives each finding of a block once, as soon as it is made. Its callers take turns.
class LiveFindings {
 public:
  explicit LiveFindings(const Recorder::Mark& since);

  // A report with only the findings that are new, if there are any. Cheap if nothing has happened.
  std::optional<Report> take();
  // The same of the block's final report.
  Report take_rest(Report report);

 private:
  // What stays the same while a finding's severity, harm and figures change.
  using Key = std::tuple<uint32_t, std::string, std::string>;

  bool may_have_news();
  [[nodiscard]] std::set<uint32_t> settled_sites() const;
  void drop_told(Report& report);

  Recorder::Mark since_;
  std::set<Key> told_;
  int64_t news_ = 0;
  int64_t step_ = 0;

  // Counts of sinks: at the last look, and as the last two steps ended.
  int64_t seen_sinks_ = 0;
  int64_t sinks_a_step_ago_ = 0;
  int64_t settled_sinks_ = 0;
  int64_t judged_sinks_ = 0;  // `settled_sinks_` at the last look
  // The sequence numbers at those two ends.
  uint64_t sequence_a_step_ago_ = 0;
  uint64_t settled_ = 0;

  int64_t looks_ = 0;
  std::chrono::steady_clock::time_point next_look_;
};

}  // namespace whynan
