#pragma once

#include "whynan/trace/records.h"
#include "whynan/training/loss_history.h"

namespace whynan::training {

// The rows of a batch that weigh far more in the gradient than the others, if they are few.
Shape heavy_rows(std::span<const double> weights);

// Rows that an adapter has left out of one layer's gradient.
struct RowTrial {
  Shape rows;
  Shape dataset_indices;
  double gradient = 0;
  double gradient_without_rows = 0;
};

// Finds a jump of the loss that has set the training back. Most jumps do no harm, and are no finding.
class SpikeWatch {
 public:
  // `history` does not have the step's loss yet.
  void add(const Step& step, const LossHistory& history, const std::optional<RowTrial>& trial);
  [[nodiscard]] bool wants_sample() const { return state_ == kJudging; }
  [[nodiscard]] std::optional<Symptom> symptom(const LossHistory& history) const;

 private:
  enum State : uint8_t { kCalm, kJudging, kHarmed, kOver };

  void begin(const Step& step, const LossHistory& history, const std::optional<RowTrial>& trial);
  void judge(const Step& step, const LossHistory& history);
  [[nodiscard]] bool is_costly(const LossHistory& history) const;

  State state_ = kCalm;
  RiseWitness witness_;
  double usual_gradient_ = 0;
  Symptom spike_;
  double high_ = 0;  // of the losses before it
  int64_t steps_since_ = 0;
  bool has_fallen_back_ = false;  // at once
  double swamped_for_ = 0;        // the steps that the optimizer needs to forget its gradient
  double cost_ = 0;               // in steps, once it is over
};

}  // namespace whynan::training
