#include "whynan/training/divergence_watch.h"

#include <algorithm>
#include <cmath>

#include "whynan/base/thresholds.h"

namespace whynan::training {
namespace {

// Of one rise.
constexpr int64_t kSampledSteps = 64;

}  // namespace

bool DivergenceWatch::wants_sample() const {
  return !symptom_ && (steps_up_ > 0 ? steps_up_ <= kSampledSteps : steps_ > 2 && steps_ <= kSampledSteps);
}

void DivergenceWatch::add(const Step& step, const LossHistory& history) {
  const double loss = step.loss.value_or(0);
  const auto window = static_cast<size_t>(std::clamp<int64_t>(history.count() / 3, 7, 25));
  const double level = history.quantile(0.5, window);
  const double low = history.quantile(0.25, window);
  // The very first update may do the harm. Among noisy losses, though, the first may be low by chance.
  const bool is_smooth = history.quantile(0.75, window) < 3 * low;
  const double start = is_smooth ? std::min(history.first(), history.start()) : history.start();
  if (history.count() >= LossHistory::kFirstLosses && (!best_ || level < *best_)) {
    best_ = level;
    rate_at_best_ = step.rate;
  }
  const double best = std::min(best_.value_or(history.first()), start);
  const double good =
      best + std::max(threshold::kNearBest * std::abs(best), threshold::kNearProgress * (start - best));
  if (history.count() == 1 || (loss <= good && level <= good && (best_ || loss <= history.first()))) {
    witness_.restart(step);
    first_step_ = step.number + 1;
    steps_ = steps_up_ = 0;
    highest_ = loss;
    is_own_doing_ = has_stale_gradients_ = false;
    symptom_.reset();
    return;
  }

  ++steps_;
  highest_ = std::max(highest_, loss);
  const auto is_up = [&](double value) {
    const bool has_lost_progress = value - best > (threshold::kDivergedLoss - 1) * std::abs(best) &&
                                   value - best >= threshold::kLostProgress * (start - best) &&
                                   step.rate <= threshold::kRaisedRate * rate_at_best_;
    return start > 0 && (value > threshold::kDivergedLoss * start || has_lost_progress);
  };
  steps_up_ = is_up(level) && low > good ? steps_up_ + 1 : 0;
  // A model that one or two updates have wrecked may have no slope left to ask afterwards.
  constexpr int64_t kSuddenSteps = 3;
  const bool is_sudden = step.number - witness_.sound_step().value_or(-kSuddenSteps - 1) <= kSuddenSteps &&
                         loss > threshold::kDivergedLoss * std::min(start, history.first());
  const bool is_blamed = witness_.ask(step, loss - best) == RiseWitness::kWeights;
  is_own_doing_ |= (is_sudden && is_blamed) || (steps_up_ > 0 && witness_.blames_weights());
  if (const Sample* sample = step.sample; sample != nullptr && !sample->stale.empty())
    has_stale_gradients_ = sample->norm(sample->stale) > 0;

  const bool is_likely = witness_.cannot_tell() && !history.was_negative();
  if (!symptom_ && (steps_up_ < threshold::kStepsToStayUp || !(is_own_doing_ || is_likely))) return;
  symptom_ = {.kind = SymptomKind::kDivergence,
              .step = first_step_,
              .reason = has_stale_gradients_ ? SymptomReason::kStaleGradients
                        : is_own_doing_      ? SymptomReason::kUpdate
                                             : SymptomReason::kUnknown,
              .usual = best,
              .found = highest_,
              .after = level};
}

}  // namespace whynan::training
