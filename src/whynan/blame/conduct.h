#pragma once

#include <set>

#include "whynan/trace/journal.h"

namespace whynan {

// What one process did about its non-finite values, gathered from all of its sinks: which steps its loss
// scaler skipped, which losses it trained on, and what it tested or filtered. The policy's rules read this.
struct Conduct {
  // With `live`, the program has not had its chance to skip the current step yet.
  Conduct(const Journal& journal, bool live);

  [[nodiscard]] bool is_in_skipped_step(const Sink& sink, const Birth& birth) const;
  [[nodiscard]] bool follows_from_overflow(const Sink& sink, const Birth& birth) const;
  // After the first harm by a value from this birth's site.
  [[nodiscard]] bool went_on(const Birth& birth) const;
  // It meets that site's values in batch after batch, and makes no more updates.
  [[nodiscard]] bool has_stalled(const Birth& birth) const;

  const Journal& journal;
  bool is_live;
  std::set<int64_t> collapsing_steps;  // skipped by a loss scaler, to no end
  std::set<uint64_t> trained_on;       // births that reached a loss
  std::set<uint64_t> turned_down;      // those that reached one, were tested for, and then led to no update
  std::set<uint64_t> buffered;         // those that reached a buffer
  std::set<uint32_t> filtered_sites;   // a comparison of their values was used to pick elements
  uint64_t last_test = 0;              // the sequence number of a test or comparison that met a bad value
  bool has_harmed_state = false;

 private:
  void find_collapse();

  std::set<int64_t> skipped_steps_;
  std::map<int64_t, uint64_t> first_wrong_zero_;  // by step, its sequence number
  std::map<uint32_t, const Sink*> first_sinks_;   // by birth site
  std::map<uint32_t, std::set<uint64_t>> births_since_last_update_;
};

inline bool is_state(SinkKind kind) {
  return kind == SinkKind::kWeight || kind == SinkKind::kOptimizerState || kind == SinkKind::kBuffer;
}

}  // namespace whynan
