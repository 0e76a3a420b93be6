#pragma once

#include "whynan/capture/site_table.h"
#include "whynan/trace/codec.h"

namespace whynan {

class JournalKeeper;
struct RecordingOptions;

// Watches a recording as it is written: raises early warnings, and tells of them and of faults at once.
class Lookout {
 public:
  Lookout(JournalKeeper& keeper, const SiteTable& sites, const RecordingOptions& options);
  ~Lookout();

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
