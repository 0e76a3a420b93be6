#pragma once

#include "whynan/record/site_table.h"
#include "whynan/trace/codec.h"

namespace whynan {

class JournalWriter;
struct RecordingOptions;

// Watches a recording as it is written: raises early warnings, and tells of them and of faults at once.
class LiveAlerts {
 public:
  LiveAlerts(JournalWriter& journal_writer, const SiteTable& sites, const RecordingOptions& options);
  ~LiveAlerts();

  void see(const EventView& event);
  void see(const Event& event);
  void see(const LossScale& scale);
  void see(const Sink& sink);
  void step_ended();
  // See GrowthForecast.
  [[nodiscard]] int64_t wants_steps_until() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace whynan
