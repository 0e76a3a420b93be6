#include "whynan/blame/growth.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace whynan {
namespace {

constexpr double kLeastFactor = 1000;
constexpr int64_t kLeastSteps = 3;
// A rise is over when it falls back to this multiple of its start, or does not double for this many steps.
constexpr double kNoise = 2;
constexpr int64_t kMaxStepsToDouble = 50;

}  // namespace

void GrowthTracker::Series::close_step() {
  if (step < 0 || largest == 0) return;
  // What happened in a gap is unknown: it may have doubled there at once.
  const int64_t seen_until = largest >= 2 * last_doubling ? rise.last_step + 1 : step;
  const bool stalled = seen_until - last_doubling_step > kMaxStepsToDouble;
  const bool fell_back = largest < rise.from || (largest < kNoise * rise.from && largest < rise.to);
  if (rise.from == 0 || fell_back || stalled || largest < last_doubling / kLeastFactor) {
    rise = {.first_step = step, .from = largest};
    last_doubling = 0;
  }
  ++rising_steps;
  if (largest < kNoise * rise.from) {
    rise.first_step = step;
    rising_steps = 0;
  }
  if (largest >= 2 * last_doubling) {
    last_doubling = largest;
    last_doubling_step = step;
  }
  rise.last_step = step;
  rise.to = largest;
}

void GrowthTracker::add(const Event& event) {
  if (!event.step) return;
  if (*event.step > last_step_) step_before_ = std::exchange(last_step_, *event.step);
  Series& series = series_.try_emplace(event.site, Series{event.sequence}).first->second;
  if (*event.step != series.step) {
    series.close_step();
    series.step = *event.step;
    series.largest = 0;
  }
  for (const Output& output : event.outputs) {
    if (is_inexact(output.dtype) && output.health.knows(Health::kLargest)) {
      series.largest = std::max(series.largest, output.health.largest);
    }
  }
}

std::optional<Growth> GrowthTracker::growth_until(int64_t step) const {
  std::optional<Growth> earliest;
  uint64_t earliest_sequence = 0;
  const int64_t latest = last_step_ < step ? last_step_ : std::min(step_before_, step - 1);
  for (auto [site, series] : series_) {
    // The last step is left out: one jump there is a spike, and no growth.
    if (series.step < step) series.close_step();
    Growth rise = series.rise;
    rise.site = site;
    if (rise.last_step < latest || series.rising_steps < kLeastSteps) continue;
    // A value that climbs from next to nothing, as an optimizer's moments do, is warming up.
    if (rise.to < kLeastFactor * std::max(rise.from, 1.0)) continue;
    if (!earliest || std::tie(rise.first_step, series.first_sequence) <
                         std::tie(earliest->first_step, earliest_sequence)) {
      earliest = rise;
      earliest_sequence = series.first_sequence;
    }
  }
  return earliest;
}

}  // namespace whynan
