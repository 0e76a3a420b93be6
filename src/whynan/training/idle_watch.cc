#include "whynan/training/idle_watch.h"

#include <algorithm>
#include <bit>

#include "whynan/base/thresholds.h"

namespace whynan::training {

// The first finds those with no gradient, and the next two see whether they reach the loss all the same.
bool IdleWatch::wants_survey() const {
  constexpr int64_t kFirstSurveys = 3;
  const int64_t pass = passes_ - first_pass_;
  if (pass <= kFirstSurveys) return true;
  // A finding has to be withdrawn before the model is freed.
  return (pass - kFirstSurveys) % threshold::kLeastTrainingSteps == 0 &&
         (symptom_ || std::has_single_bit(static_cast<uint64_t>(pass - kFirstSurveys)));
}

std::optional<SymptomReason> IdleWatch::reason_for(const State& state, const Trainable& now) const {
  const int64_t passes = passes_ - state.first_pass;
  const int64_t steps = steps_ - state.steps_before;
  const bool is_long_enough = passes >= threshold::kLeastTrainingSteps &&
                              (steps > 0 ? 2 * steps >= threshold::kLeastTrainingSteps
                                         : state.has_optimizer && passes >= threshold::kPassesWithNoStep);
  if (state.sightings < 2 || !is_long_enough) return std::nullopt;
  if (const auto stepped = stepped_.find(now.id); stepped != stepped_.end()) {
    // Weight decay may move it all the same.
    const bool is_blocked = state.first.is_blocked && !state.was_in_graph && !stepped->second;
    return is_blocked ? std::optional(SymptomReason::kCutOff) : std::nullopt;
  }
  if (state.has_changed) return std::nullopt;
  if (state.has_optimizer) {
    if (!state.was_in_graph) return SymptomReason::kCutOff;
    return steps_copies_ ? std::nullopt : std::optional(SymptomReason::kNoStep);
  }
  // To leave a teacher or a backbone out of the optimizer is a common way to freeze it.
  if (!state.was_in_graph || state.first.looks_fixed || steps_copies_ || writes_by_hand_) return std::nullopt;
  return SymptomReason::kNoOptimizer;
}

void IdleWatch::survey(std::span<const Trainable> parameters, std::span<const double> values, int64_t step,
                       bool has_pass) {
  std::map<uint64_t, State> alive;
  for (const Trainable& now : parameters) {
    const uint32_t hash = hash_of(values.first(now.picked));
    values = values.subspan(now.picked);
    alive.insert(states_.extract(now.id));
    State& state = alive.try_emplace(now.id, State{now, hash}).first->second;
    // Until the loss depends on it, a change is part of setting the model up.
    const bool has_changed = hash != state.hash || now.version != state.first.version;
    state.has_changed |= has_changed && (state.sightings > 0 || stepped_.contains(now.id));
    if (!has_pass) continue;
    state.was_in_graph |= now.is_in_graph;
    state.has_optimizer |= now.has_optimizer;
    if (!(now.is_in_graph || now.is_blocked || now.reaches_loss) || state.sightings++ > 0) continue;
    state.first = now;
    state.hash = hash;
    state.first_step = step;
    state.first_pass = passes_;
    state.steps_before = steps_;
  }
  states_ = std::move(alive);
  std::erase_if(stepped_, [&](const auto& one) { return !states_.contains(one.first); });

  const auto is_in_graph = [&](const auto& one) { return states_.at(one.first).was_in_graph; };
  steps_copies_ = !stepped_.empty() && std::ranges::none_of(stepped_, is_in_graph);

  writes_by_hand_ = std::ranges::any_of(states_, [](const auto& one) {
    return one.second.was_in_graph && one.second.has_changed && !one.second.has_optimizer;
  });

  // What was found of a model that is gone still holds.
  if (states_.contains(named_)) symptom_.reset();
  if (symptom_) return;
  for (const Trainable& now : parameters) {
    const State& state = states_.at(now.id);
    const std::optional<SymptomReason> reason = reason_for(state, now);
    if (reason && !symptom_) {
      named_ = now.id;
      symptom_ = {.kind = SymptomKind::kNeverUpdated,
                  .step = state.first_step,
                  .reason = *reason,
                  .name = now.name,
                  .dtype = now.dtype,
                  .parameters = std::ssize(parameters)};
    }
    if (reason && symptom_) ++symptom_->affected;
  }
}

}  // namespace whynan::training
