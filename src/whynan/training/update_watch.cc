#include "whynan/training/update_watch.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "whynan/base/thresholds.h"

namespace whynan::training {
namespace {

double spacing_at(double value, const DTypeInfo& type) {
  return std::ldexp(type.epsilon, std::ilogb(std::max(std::abs(value), type.smallest_normal)));
}

double root_mean_square(std::span<const double> values) {
  double squares = 0;
  for (const double value : values) squares += value * value;
  return std::sqrt(squares / static_cast<double>(values.size()));
}

}  // namespace

UpdateWatch::State& UpdateWatch::state_of(const Parameter& parameter, const Step& step, size_t first) {
  const auto [place, is_new] = places_.try_emplace(parameter.id, states_.size());
  if (is_new) states_.emplace_back();
  State& state = states_[place->second];
  if (std::ssize(state.elements) != parameter.picked || state.summary.dtype != parameter.dtype) {
    state = State();
    state.summary.dtype = parameter.dtype;
    state.summary.elements = parameter.elements;
    state.elements.resize(parameter.picked);
    state.first_step = step.number;
    state.first_size = root_mean_square(step.sample->before.subspan(first, parameter.picked));
  }
  state.summary.name = parameter.name;
  state.summary.is_replicated = parameter.is_replicated;
  state.summary.is_sharded = parameter.is_sharded;
  return state;
}

void UpdateWatch::add(const Step& step, int64_t count) {
  step.sample->for_each([&](const Parameter& parameter, size_t first) {
    State& state = state_of(parameter, step, first);
    measure(state, parameter, step, first, count);
    if (!parameter.has_gradient) return;
    ++state.gradients;
    const std::span<const double> taken =
        step.sample->taken.empty() ? step.sample->gradient : step.sample->taken;
    if (!is_zero(taken.subspan(first, parameter.picked))) ++state.slopes;
    if (parameter.rule.family != UpdateRule::kOther || !step.sample->intended.empty())
      follow_rounding(state, parameter, step, first);
  });
}

void UpdateWatch::measure(State& state, const Parameter& parameter, const Step& step, size_t first,
                          int64_t count) {
  const auto before = step.sample->before.subspan(first, parameter.picked);
  const auto after = step.sample->after.subspan(first, parameter.picked);
  const auto gradient = step.sample->gradient.subspan(first, parameter.picked);
  const UpdateRule& rule = parameter.rule;
  // What decay and one rounding may add to a step, as a share of the weight.
  const double slack = rule.rate * rule.weight_decay + info(parameter.dtype).epsilon;
  double squares = 0;
  double moved = 0;
  double largest = 0;
  for (size_t index = 0; index < before.size(); ++index) {
    const double change = std::abs(after[index] - before[index]);
    squares += change * change;
    moved += change > 0 ? 1 : 0;
    largest = std::max(largest, change - slack * std::abs(before[index]));
  }

  ParameterSummary& summary = state.summary;
  state.hash_before = hash_of(before);
  summary.is_set_by_hand |=
      summary.sampled_steps > 0 && state.last_count == count - 1 && state.hash_before != state.hash_after;
  state.hash_after = hash_of(after);
  state.gradient_hash = hash_of(gradient);
  state.last_count = count;
  const auto steps = static_cast<double>(++summary.sampled_steps);
  const auto picked = static_cast<double>(parameter.picked);
  summary.size = root_mean_square(after);
  summary.gradient_size += (root_mean_square(gradient) - summary.gradient_size) / steps;
  summary.update_size += (std::sqrt(squares / picked) - summary.update_size) / steps;
  summary.moved_share += (moved / picked - summary.moved_share) / steps;
  if (rule.rate <= 0) return;
  summary.largest_step = std::max(summary.largest_step, largest / rule.rate);

  if (rule.family != UpdateRule::kAdaptive || largest < threshold::kStepsPerRate * rule.rate ||
      largest < threshold::kLargeStepShare * state.first_size)
    return;
  // An optimizer of the framework's own takes no such step but by rounding, so one is enough.
  if (rule.rounds_plainly) ++state.large_steps;
  if (rule.rounds_plainly || count >= threshold::kUnboundedFirstSteps) ++state.large_steps;
  if (state.largest.found == 0) state.largest.step = step.number;
  if (state.largest.found == 0 || largest / rule.rate > state.largest.found / state.largest.usual) {
    state.largest.usual = rule.rate;
    state.largest.found = largest;
  }
}

void UpdateWatch::follow_rounding(State& state, const Parameter& parameter, const Step& step, size_t first) {
  const Sample& sample = *step.sample;
  const UpdateRule& rule = parameter.rule;
  const DTypeInfo& type = info(parameter.dtype);
  const double first_bias = 1 - std::pow(rule.first_decay, state.gradients);
  const double second_bias = 1 - std::pow(rule.second_decay, state.gradients);
  const auto intended_for = [&](Element& element, double gradient) {
    if (rule.family == UpdateRule::kMomentum) {
      element.mean = rule.first_decay * element.mean + gradient;
      return -rule.rate * element.mean;
    }
    element.mean += (1 - rule.first_decay) * (gradient - element.mean);
    element.square += (1 - rule.second_decay) * (gradient * gradient - element.square);
    const double root = std::sqrt(element.square / second_bias) + rule.epsilon;
    return root > 0 ? -rule.rate * element.mean / first_bias / root : 0;
  };

  double intended_squares = 0;
  double lost_squares = 0;
  double gain = 0;
  double lost_steps = 0;
  double spacings = 0;
  double stuck = 0;
  for (size_t index = first; Element & element : state.elements) {
    const size_t at = index++;
    const double intended =
        sample.intended.empty() ? intended_for(element, sample.gradient[at]) : sample.intended[at];
    element.intended += intended;
    intended_squares += element.intended * element.intended;
    const bool has_moved = sample.after[at] != sample.before[at];
    const bool has_moved_since = std::exchange(element.value, sample.after[at]) != sample.before[at];
    if ((has_moved || has_moved_since) && !rule.rounds_plainly) element.lost = 0;
    if (has_moved && element.lost == 0) continue;
    const double spacing = spacing_at(sample.before[at], type);
    if (rule.rounds_plainly || std::abs(element.lost) >= threshold::kCarriedSpacings * spacing) {
      // This step's gradient has had no part in what was lost so far, so its noise averages out.
      if (!step.slope.empty()) gain -= step.slope[at] * element.lost;
      lost_squares += element.lost * element.lost;
    }
    if (has_moved || intended == 0 || std::abs(intended) > spacing) continue;
    element.lost += intended;
    lost_steps += std::abs(intended);
    spacings += spacing;
    ++stuck;
  }
  state.intended_squares = intended_squares * parameter.weight();
  state.lost_squares = lost_squares * parameter.weight();
  state.summary.lost_share =
      intended_squares > 0 ? std::min(std::sqrt(lost_squares / intended_squares), 1.0) : 0;
  constexpr double kStepsOfLate = 16;
  state.lost_gain += (gain * parameter.weight() - state.lost_gain) / kStepsOfLate;
  if (stuck > 0 && lost_steps / stuck > state.lost_step) {
    state.lost_step = lost_steps / stuck;
    state.spacing = spacings / stuck;
  }
}

std::optional<Symptom> UpdateWatch::too_large() const {
  std::optional<Symptom> worst;
  int64_t affected = 0;
  for (const State& state : states_) {
    if (state.large_steps < 2) continue;
    ++affected;
    const auto order = [](const Symptom& one) { return std::pair(one.step, -one.found / one.usual); };
    if (worst && order(*worst) <= order(state.largest)) continue;
    worst = state.largest;
    worst->kind = SymptomKind::kUpdateTooLarge;
    worst->name = state.summary.name;
    worst->dtype = state.summary.dtype;
  }
  if (worst) worst->affected = affected;
  return worst;
}

std::optional<Symptom> UpdateWatch::rounded_away(const LossHistory& history) const {
  const State* worst = nullptr;
  double intended = 0;
  double lost = 0;
  double gain = 0;
  int64_t affected = 0;
  for (const State& state : states_) {
    intended += state.intended_squares;
    if (state.gradients >= threshold::kLeastTrainingSteps) lost += state.lost_squares;
  }
  const double share = lost > 0 ? std::sqrt(lost / intended) : 0;
  const double least_share =
      share >= threshold::kMostUpdates ? threshold::kMostUpdates : threshold::kLostUpdateShare;
  for (const State& state : states_) {
    if (state.gradients < threshold::kLeastTrainingSteps) continue;
    if (state.summary.lost_share < least_share) continue;
    ++affected;
    gain += state.lost_gain;
    if (worst == nullptr || state.lost_gain > worst->lost_gain) worst = &state;
  }
  if (worst == nullptr) return std::nullopt;
  const bool would_gain = history.count() > 0 &&
                          gain >= threshold::kLostGainOfFirstLoss * std::abs(history.start()) &&
                          (share >= threshold::kMostUpdates ||
                           gain >= threshold::kLostGainOfLoss * std::abs(history.quantile(0.5)));
  if (share < threshold::kLostUpdateShare && !would_gain) return std::nullopt;
  return Symptom{.kind = SymptomKind::kUpdateRoundedAway,
                 .step = worst->first_step,
                 .name = worst->summary.name,
                 .dtype = worst->summary.dtype,
                 .affected = affected,
                 .usual = worst->lost_step,
                 .found = worst->spacing,
                 .after = worst->summary.lost_share};
}

std::optional<Symptom> UpdateWatch::unmoved() const {
  const auto has_moved = [](const State& state) {
    return state.summary.moved_share > 0 || state.summary.is_set_by_hand || state.lost_squares > 0;
  };
  const auto stepped = std::ranges::find_if(
      states_, [](const State& state) { return state.slopes >= threshold::kLeastTrainingSteps; });
  if (stepped == states_.end() || std::ranges::any_of(states_, has_moved)) return stuck_at_zero();
  return Symptom{.kind = SymptomKind::kNeverUpdated,
                 .step = stepped->first_step,
                 .reason = SymptomReason::kNoMovement,
                 .name = stepped->summary.name,
                 .dtype = stepped->summary.dtype,
                 .affected = std::ssize(states_),
                 .found = stepped->summary.gradient_size};
}

std::optional<Symptom> UpdateWatch::stuck_at_zero() const {
  // A sample of a large table may miss the few rows that are used. Many such tables are not all unused.
  constexpr ptrdiff_t kMany = 8;
  const auto is_stuck = [](const State& state) {
    return state.gradients >= threshold::kLeastTrainingSteps && state.slopes == 0 && state.summary.size == 0;
  };
  const auto count = std::ranges::count_if(states_, is_stuck);
  const auto is_sure = [&](const State& state) {
    return is_stuck(state) && (count >= kMany || std::ssize(state.elements) == state.summary.elements);
  };
  const auto first = std::ranges::adjacent_find(
      states_, [&](const State& one, const State& next) { return is_sure(one) && is_sure(next); });
  if (first == states_.end()) return std::nullopt;
  return Symptom{.kind = SymptomKind::kNeverUpdated,
                 .step = first->first_step,
                 .reason = SymptomReason::kZeroStart,
                 .name = first->summary.name,
                 .dtype = first->summary.dtype,
                 .affected = count};
}

std::vector<Symptom> UpdateWatch::symptoms(const LossHistory& history) const {
  std::vector<Symptom> found;
  for (const std::optional<Symptom>& symptom : {too_large(), rounded_away(history), unmoved()}) {
    if (symptom) found.emplace_back(*symptom).parameters = std::ssize(states_);
  }
  return found;
}

ParameterTable UpdateWatch::table() const {
  ParameterTable table;
  for (const State& state : states_) table.parameters.push_back(state.summary);
  return table;
}

ParameterHashes UpdateWatch::hashes() const {
  ParameterHashes hashes;
  for (const State& state : states_) {
    hashes.weights.push_back(state.hash_before);
    hashes.gradients.push_back(state.gradient_hash);
  }
  return hashes;
}

}  // namespace whynan::training
