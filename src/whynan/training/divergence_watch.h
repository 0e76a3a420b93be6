#pragma once

#include "whynan/trace/records.h"
#include "whynan/training/loss_history.h"

namespace whynan::training {

// Finds a loss that has risen and stays up, through the optimizer's own doing.
class DivergenceWatch {
 public:
  // `history` has the step's loss.
  void add(const Step& step, const LossHistory& history);
  [[nodiscard]] bool wants_sample() const;
  // It is withdrawn once the loss is back at its best.
  [[nodiscard]] const std::optional<Symptom>& symptom() const { return symptom_; }

 private:
  RiseWitness witness_;
  std::optional<double> best_;  // the lowest median
  double rate_at_best_ = 0;
  // Of the present rise:
  int64_t first_step_ = 0;
  int64_t steps_ = 0;
  int64_t steps_up_ = 0;
  double highest_ = 0;
  bool is_own_doing_ = false;
  bool has_stale_gradients_ = false;
  std::optional<Symptom> symptom_;
};

}  // namespace whynan::training
