#include "whynan/blame/conduct.h"

#include <algorithm>

#include "whynan/base/thresholds.h"
#include "whynan/lineage/unwritten_memory.h"
#include "whynan/trace/sinks.h"

namespace whynan {

using enum SinkKind;

Conduct::Conduct(const Journal& journal, bool live) : journal(journal), is_live(live || journal.is_running) {
  for (const LossScale& scale : journal.loss_scales) {
    if (scale.skipped) skipped_steps_.insert(scale.step);
  }
  std::set<uint64_t> kept;
  std::map<uint64_t, int64_t> loss_steps;
  for (const Sink& sink : journal.sinks) {
    const auto birth = journal.births.find(sink.birth);
    if (birth == journal.births.end() || is_expected(sink) || is_finite_garbage(birth->second)) continue;
    if (sink.kind == kBuffer) buffered.insert(sink.birth);
    if (sink.kind == kFiltered) filtered_sites.insert(birth->second.site);
    if (sink.kind == kTest || sink.kind == kCompared) last_test = std::max(last_test, sink.sequence);
    if (sink.kind == kFiltered || sink.kind == kCompared) continue;
    has_harmed_state = has_harmed_state || is_state(sink.kind);
    const int64_t step = sink.step.value_or(0);
    if (sink.kind == kWrongZero) first_wrong_zero_.try_emplace(step, sink.sequence);
    if (sink.kind == kLoss) {
      trained_on.insert(sink.birth);
      loss_steps[sink.birth] = step;
    }
    // The gradients were taken, but the program looked at them before any update.
    const auto loss = loss_steps.find(sink.birth);
    const bool is_in_time =
        loss != loss_steps.end() && (loss->second == step || skipped_steps_.contains(loss->second));
    if (sink.kind == kTest && is_in_time && !kept.contains(sink.birth) && trained_on.erase(sink.birth) != 0)
      turned_down.insert(sink.birth);
    if (is_state(sink.kind) || sink.kind == kGradient) {
      kept.insert(sink.birth);
      if (turned_down.erase(sink.birth) != 0) trained_on.insert(sink.birth);
    }
    first_sinks_.try_emplace(birth->second.site, &sink);
    if (step >= journal.progress.steps) births_since_last_update_[birth->second.site].insert(sink.birth);
  }
  find_collapse();
}

void Conduct::find_collapse() {
  // The fall starts after the last time that the scale rose.
  std::vector<LossScale> fall;
  for (const LossScale& scale : journal.loss_scales) {
    if (!scale.skipped) continue;
    if (!fall.empty() && scale.scale >= fall.back().scale && scale.step != fall.back().step) fall.clear();
    fall.push_back(scale);
    if (scale.scale >= 1 || scale.scale * threshold::kScaleCollapse > fall.front().scale) continue;
    // The first skips of a run only find the scale, if good steps follow them.
    auto first = fall.begin();
    while (first != fall.end() && first->step == first - fall.begin()) ++first;
    for (auto skip = first == fall.end() ? fall.begin() : first; skip != fall.end(); ++skip) {
      collapsing_steps.insert(skip->step);
    }
    break;
  }

  std::set<int64_t> forward_steps;
  for (const Sink& sink : journal.sinks) {
    if (sink.kind == kLoss && !is_expected(sink) && sink.step && skipped_steps_.contains(*sink.step))
      forward_steps.insert(*sink.step);
  }
  std::vector<int64_t> streak;
  for (const int64_t step : forward_steps) {
    if (!streak.empty() && step != streak.back() + 1) streak.clear();
    streak.push_back(step);
    const bool is_whole_run = !is_live && std::ssize(streak) == journal.progress.steps;
    if (streak.size() == threshold::kForwardOverflowSteps || is_whole_run)
      collapsing_steps.insert(streak.begin(), streak.end());
  }
}

bool Conduct::is_in_skipped_step(const Sink& sink, const Birth& birth) const {
  const int64_t born = birth.step.value_or(-1);
  const bool undecided = is_live && !journal.loss_scales.empty() && born >= journal.progress.steps;
  return undecided || skipped_steps_.contains(born) || skipped_steps_.contains(sink.step.value_or(-1));
}

bool Conduct::follows_from_overflow(const Sink& sink, const Birth& birth) const {
  const auto zero = first_wrong_zero_.find(sink.step.value_or(0));
  const auto elsewhere = journal.born_elsewhere.find(birth.id);
  // A value whose sender is unknown gets the benefit of the doubt: that rank has a verdict of its own.
  // So does one whose birth nobody saw.
  return birth.kind == BirthKind::kOverflow || birth.kind == BirthKind::kUnchecked ||
         birth.kind == BirthKind::kReceived ||
         (elsewhere != journal.born_elsewhere.end() && elsewhere->second.follows_overflow) ||
         (zero != first_wrong_zero_.end() && zero->second < birth.sequence);
}

bool Conduct::went_on(const Birth& birth) const {
  const Progress& progress = journal.progress;
  const Sink& first = *first_sinks_.at(birth.site);
  return is_live ||
         (progress.trains ? first.step.value_or(0) < progress.steps
                          : first.sequence + threshold::kOpsToGoOn < static_cast<uint64_t>(progress.ops));
}

bool Conduct::has_stalled(const Birth& birth) const {
  const auto recent = births_since_last_update_.find(birth.site);
  return journal.progress.trains && recent != births_since_last_update_.end() &&
         recent->second.size() >= threshold::kStalledBatches;
}

}  // namespace whynan
