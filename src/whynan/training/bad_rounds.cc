// What a program of functions and arrays did about a bad loss or gradient: it applied it, skipped it, or left
// it to a loss scaler.

#include <algorithm>
#include <utility>

#include "whynan/base/thresholds.h"
#include "whynan/training/training_tracker.h"

namespace whynan {
namespace {

// By an update: what a gradient is taken for may also be data, or hold a mask.
bool is_spoilt(const TrainingTracker::Tensor& tensor, bool follows_bad_update) {
  return !tensor.is_finite && tensor.has_origins && (follows_bad_update || tensor.from_gradient);
}

}  // namespace

TrainingTracker::Harms TrainingTracker::weights_seen(int64_t site, std::span<const Tensor> weights,
                                                     uint64_t content, uint32_t stack) {
  Harms harms;
  const bool has_bad_update = !round_.updates.empty();
  const bool is_ruined =
      std::exchange(has_seen_weights_, true) &&
      std::ranges::any_of(weights, [&](const Tensor& weight) { return is_spoilt(weight, has_bad_update); });
  if (is_ruined || is_in_round(site)) {
    Harm ruin{SinkKind::kWeight, has_bad_update ? round_.updates[0].stack : stack, "update"};
    const auto before = round_.contents.find(site);
    const bool is_kept = before != round_.contents.end() && before->second == content;
    // An optimizer that is gathering gradients leaves the weights alone in any case.
    const bool is_meant = !round_.tested.empty() || round_number_ >= optimizer_rounds_;
    round_is_skipped_ = !judge_round(!is_ruined && is_kept && is_meant && round_.is_bad(), is_ruined, harms);
    if (is_ruined) {
      for (const Tensor& weight : weights) ruin.tensors.push_back(weight.handle);
      harms.push_back(std::move(ruin));
    }
  }
  round_.contents[site] = content;
  return harms;
}

TrainingTracker::Harms TrainingTracker::weights_unseen(int64_t site) {
  Harms harms;
  if (round_.is_bad() && is_in_round(site)) judge_round(round_.guards_itself, false, harms);
  return harms;
}

TrainingTracker::Harms TrainingTracker::loss_seen(const Tensor& loss, double scale, uint32_t stack) {
  round_.scale = scale;
  if (loss.is_finite) return {};
  round_.losses.push_back({loss.handle, stack});
  // This alone is a skipped batch. It keeps the loss's place before whatever its gradient does.
  return {{SinkKind::kEscape, stack, "grad", {loss.handle}, true}};
}

bool TrainingTracker::is_bad_loss(const Tensor& tensor) const {
  return !round_.losses.empty() && tensor.elements == 1 && !tensor.is_finite;
}

void TrainingTracker::tensor_tested(const Tensor& tensor, uint32_t stack) {
  if (!tensor.is_finite && (tensor.from_gradient || is_bad_loss(tensor)))
    round_.tested.push_back({tensor.handle, stack});
}

void TrainingTracker::weight_moved(const Tensor& sum, uint32_t stack) {
  if (!sum.is_finite && sum.from_gradient) round_.updates.push_back({sum.handle, stack});
}

void TrainingTracker::call_returned(std::span<const Tensor> results) {
  const auto is_bad_update = [](const Tensor& result) { return result.rank > 0 && is_spoilt(result, false); };
  if (round_.tested.empty() || std::ranges::any_of(results, is_bad_update)) return;
  round_.updates.clear();
  round_.guards_itself = true;
}

TrainingTracker::Harms TrainingTracker::no_gradient_follows() {
  const bool is_applied = !round_.updates.empty();
  // With no next round to show it, a tested gradient may as well have been cleaned and applied.
  const bool is_skipped =
      !round_.tested.empty() && !is_applied && (!round_.losses.empty() || skips_ > 0 || is_scaled());
  const bool guards_itself = round_.guards_itself;
  Harm ruin{SinkKind::kWeight, is_applied ? round_.updates[0].stack : 0, "update"};
  for (const Noted& update : round_.updates) ruin.tensors.push_back(update.tensor);
  Harms harms;
  const bool counts = judge_round(is_skipped, is_applied, harms);
  if (is_applied) harms.push_back(std::move(ruin));
  // A program that would have gone on has not stopped for the one batch that it skipped.
  const bool has_gone_on = guards_itself && skips_ == 1;
  // One gradient with no update is not training.
  last_round_counts_ |= !sites_.empty() && ((counts && (step_ > 0 || is_applied)) || has_gone_on);
  return harms;
}

bool TrainingTracker::is_scaled() const {
  if (round_.scale != 0) return round_.scale >= threshold::kLeastFirstLossScale || has_scaler_;
  // An eager product is not replayed while it is finite, so there the scale is never seen.
  return round_.overflowed_half && round_.losses.empty() && skips_ < threshold::kMaxScaleHalvings;
}

bool TrainingTracker::judge_round(bool is_skipped, bool is_applied, Harms& harms) {
  const bool is_pardoned = is_skipped && is_scaled();
  const Round round = std::exchange(round_, {});
  skips_ = is_skipped ? skips_ + 1 : 0;
  if (is_pardoned) {
    scaler_skipped(step_, round.scale != 0 ? round.scale : 1);
    // The round counts, though it left the weights alone.
    for (auto& [site, known] : weights_) known.are_kept = false;
    if (optimizer_rounds_ != 0) count_round();
  }
  if (std::exchange(passed_over_step_, step_) != step_) passed_over_.clear();
  const bool is_guarded = !is_pardoned && !is_applied && (is_skipped || !round.tested.empty());
  if (!is_guarded) {
    for (const Noted& loss : round.losses.empty() && is_applied ? passed_over_ : round.losses)
      harms.push_back({SinkKind::kLoss, loss.stack, "grad", {loss.tensor}, true});
  } else if (round.tested.empty() && passed_over_.empty()) {
    passed_over_ = round.losses;
  }
  if (!is_skipped) return true;
  for (const Noted& tested : round.tested)
    harms.push_back(
        {is_pardoned ? SinkKind::kGradient : SinkKind::kEscape, tested.stack, "isfinite", {tested.tensor}});
  return is_pardoned;
}

}  // namespace whynan
