#pragma once

#include <unordered_map>

#include "whynan/blame/report.h"

namespace whynan {

// Follows each site's largest magnitude from step to step, in memory that does not grow with the steps.
// Steps may be missing, as at the sentinel level and in a thinned trace.
class GrowthTracker {
 public:
  void add(const Event& event);
  // The growth that led up to `step`, if there was any to speak of.
  [[nodiscard]] std::optional<Growth> growth_until(int64_t step) const;

 private:
  struct Series {
    uint64_t first_sequence = 0;
    int64_t step = -1;  // the one being gathered
    double largest = 0;
    Growth rise;  // up to the step before
    int64_t rising_steps = 0;
    int64_t last_doubling_step = 0;
    double last_doubling = 0;

    void close_step();
  };

  std::unordered_map<uint32_t, Series> series_;
  int64_t last_step_ = -1;
  int64_t step_before_ = -1;  // the last but one that has events
};

}  // namespace whynan
