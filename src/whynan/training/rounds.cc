// Steps of a program that has only functions and arrays.

#include <algorithm>
#include <utility>

#include "whynan/training/training_tracker.h"

namespace whynan {

bool TrainingTracker::is_in_round(int64_t site) const {
  return std::ranges::find(sites_, site) != sites_.end();
}

bool TrainingTracker::is_last_round() const {
  return optimizer_rounds_ != 0 ? round_number_ >= optimizer_rounds_ : round_number_ == usual_rounds_;
}

bool TrainingTracker::ends_step(int64_t site) {
  return !weights_[site].are_kept && (optimizer_rounds_ == 0 || is_last_round());
}

void TrainingTracker::count_round() {
  // A forward pass may have ended the step already.
  if (step_ == step_of_round_) begin_update();
}

void TrainingTracker::weights_are(int64_t site, uint64_t identity) {
  Weights& known = weights_[site];
  known = {identity, known.identity == identity};
}

void TrainingTracker::gradient_expected(int64_t site) {
  if (!is_undecided() && is_in_round(site) && ends_step(site)) count_round();
}

bool TrainingTracker::gradient_began(int64_t site) {
  const bool counts = !std::exchange(round_is_skipped_, false);
  const bool is_new_round = is_in_round(site);
  if (is_new_round) {
    if (counts && ends_step(site)) {
      count_round();
      usual_rounds_ = std::exchange(round_number_, 1);
    } else if (counts) {
      ++round_number_;
    }
    forward_began();
    step_of_round_ = step_;
    closing_site_ = sites_.back();
    sites_.clear();
  }
  gradient_ = kFresh;
  last_round_counts_ = false;
  weights_[site].are_kept = false;
  sites_.push_back(site);
  return is_new_round;
}

void TrainingTracker::gradient_ended(int64_t site, bool has_updated) {
  // So that the batch which is prepared next belongs to the next step.
  const bool is_first_update = has_updated && !sites_.empty() && site == sites_.front();
  if (!is_undecided() && (is_first_update || site == closing_site_) && is_last_round()) count_round();
}

}  // namespace whynan
