#include "whynan/training/spike_watch.h"

#include <algorithm>
#include <cmath>

#include "whynan/base/thresholds.h"

namespace whynan::training {
namespace {

// Until one gradient of so many times the usual norm has faded from the second moment.
double steps_to_forget(double ratio, const Sample& sample) {
  const auto adaptive = std::ranges::find(sample.parameters, UpdateRule::kAdaptive,
                                          [](const Parameter& parameter) { return parameter.rule.family; });
  if (adaptive == sample.parameters.end() || adaptive->rule.second_decay >= 1) return 0;
  const double share = 1 - adaptive->rule.second_decay;
  return std::log(ratio * ratio * share) / share;
}

}  // namespace

Shape heavy_rows(std::span<const double> weights) {
  if (weights.empty()) return {};
  std::vector<double> sorted(weights.begin(), weights.end());
  std::ranges::sort(sorted);
  // Where the model has learnt most rows well, the median is next to nothing.
  const double least = std::max(threshold::kGuiltyRow * sorted[(sorted.size() - 1) / 2],
                                sorted.back() / threshold::kGuiltyRow);
  Shape rows;
  for (size_t row = 0; row < weights.size(); ++row) {
    if (weights[row] > least) rows.push_back(static_cast<int64_t>(row));
  }
  return rows;
}

bool SpikeWatch::is_costly(const LossHistory& history) const {
  return cost_ >= std::min(threshold::kCostlySteps,
                           threshold::kCostlyShareOfRun * static_cast<double>(history.count()));
}

std::optional<Symptom> SpikeWatch::symptom(const LossHistory& history) const {
  return state_ == kHarmed || (state_ == kOver && is_costly(history)) ? std::optional(spike_) : std::nullopt;
}

void SpikeWatch::add(const Step& step, const LossHistory& history, const std::optional<RowTrial>& trial) {
  const double loss = step.loss.value_or(0);
  ++steps_since_;
  if (state_ == kOver && !is_costly(history)) state_ = kCalm;
  const bool has_passed = state_ == kJudging && history.quantile(0.5, 1) <= high_;
  if ((state_ == kCalm || has_passed) && history.is_jump(loss)) return begin(step, history, trial);
  if (state_ == kJudging) return judge(step, history);
  if (state_ == kHarmed && history.quantile(0.5, threshold::kStepsToJudge / 2) <= high_) {
    cost_ = static_cast<double>(steps_since_);
    state_ = kOver;
  }
  if (state_ != kCalm || step.sample == nullptr) return;
  witness_.restart(step);
  // It follows a rise at once and a fall slowly, so it is near the top of the usual range.
  constexpr double kFall = 0.9;
  usual_gradient_ = std::max(kFall * usual_gradient_, step.sample->norm(step.sample->gradient));
}

void SpikeWatch::begin(const Step& step, const LossHistory& history, const std::optional<RowTrial>& trial) {
  const double loss = step.loss.value_or(0);
  state_ = kJudging;
  steps_since_ = 0;
  high_ = history.quantile(0.9);
  spike_ = {
      .kind = SymptomKind::kLossSpike, .step = step.number, .usual = history.quantile(0.5), .found = loss};
  const bool knows_update = witness_.sound_step() == step.number - 1;
  if (!knows_update) witness_.restart(step);
  const auto answer = witness_.ask(step, loss - spike_.usual);
  witness_.forget_answers();
  if (answer == RiseWitness::kWeights) spike_.reason = SymptomReason::kUpdate;
  if (answer == RiseWitness::kTask) spike_.reason = SymptomReason::kBatch;
  const double ratio = step.sample != nullptr && usual_gradient_ > 0
                           ? step.sample->norm(step.sample->gradient) / usual_gradient_
                           : 0;
  // Smaller steps cost a model nothing once it has converged.
  const double start = std::abs(history.start());
  const bool swamps = ratio >= threshold::kSwampingGradient && loss >= threshold::kSwampingLoss * start &&
                      std::abs(spike_.usual) >= threshold::kConvergedShare * start;
  swamped_for_ = swamps ? steps_to_forget(ratio, *step.sample) : 0;
  if (trial && spike_.reason != SymptomReason::kUpdate &&
      trial->gradient_without_rows <= threshold::kGradientWithoutRows * trial->gradient) {
    spike_.reason = SymptomReason::kBatch;
    spike_.rows = trial->rows;
    spike_.dataset_indices = trial->dataset_indices;
    spike_.gradient = trial->gradient;
    spike_.gradient_without_rows = trial->gradient_without_rows;
  }
}

void SpikeWatch::judge(const Step& step, const LossHistory& history) {
  const double loss = step.loss.value_or(0);
  if (steps_since_ == 1) {
    has_fallen_back_ = loss - spike_.usual < threshold::kOwnShareOfRise * (spike_.found - spike_.usual);
    if (has_fallen_back_ && spike_.reason == SymptomReason::kUnknown) spike_.reason = SymptomReason::kBatch;
    if (has_fallen_back_ && swamped_for_ > 0 && spike_.reason == SymptomReason::kBatch) {
      spike_.reason = SymptomReason::kSwampedState;
      spike_.after = cost_ = swamped_for_;
      if (is_costly(history)) return void(state_ = kOver);
      spike_.reason = SymptomReason::kBatch;
    }
  }
  if (loss > high_) witness_.ask(step, loss - spike_.usual);
  if (steps_since_ < threshold::kStepsToJudge) return;
  spike_.after = history.quantile(0.5, threshold::kStepsToJudge - 1);
  const bool is_worse =
      spike_.after > high_ + (threshold::kHarmOverUsual - 1) * std::abs(high_) &&
      spike_.after - spike_.usual >= threshold::kHarmOfFirstLoss * std::abs(history.start());
  // After a change of task the losses stay high too, but the updates then lower them.
  const bool is_own_doing = spike_.reason == SymptomReason::kUpdate || witness_.mostly_blames_weights() ||
                            (witness_.cannot_tell() && has_fallen_back_);
  state_ = is_worse && is_own_doing ? kHarmed : kCalm;
}

}  // namespace whynan::training
