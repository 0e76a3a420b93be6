#pragma once

#include <deque>

#include "whynan/training/sample.h"

namespace whynan::training {

// The latest losses of one optimizer, and where they began.
class LossHistory {
 public:
  void add(double loss);

  [[nodiscard]] int64_t count() const { return count_; }
  // The loss of the first steps.
  [[nodiscard]] double start() const { return start_; }
  [[nodiscard]] double first() const { return first_; }
  [[nodiscard]] bool was_negative() const { return was_negative_; }
  // Of the latest `losses`, or of all that are kept. There has to be one.
  [[nodiscard]] double quantile(double share, size_t losses = kKept) const;
  // For a loss that has not been added.
  [[nodiscard]] bool is_jump(double loss) const;

  static constexpr size_t kKept = 30;
  static constexpr int64_t kFirstLosses = 5;

 private:
  std::deque<double> latest_;
  int64_t count_ = 0;
  double first_ = 0;
  double start_ = 0;
  bool was_negative_ = false;
};

// Tells whether the weights have made the loss worse, or the task has.
//
// A loss that rises looks the same either way. But if the weights are to blame, the loss falls along the way
// back to the earlier ones, and the gradient shows how steeply. That takes no second pass.
class RiseWitness {
 public:
  enum Answer : uint8_t { kTask, kWeights, kUnknown };

  // Takes the weights that this step began with for the sound ones, and forgets the answers so far.
  void restart(const Step& step);
  void forget_answers() { asked_ = blamed_ = unknown_ = 0; }
  [[nodiscard]] std::optional<int64_t> sound_step() const { return sound_step_; }

  // For a step whose loss is `rise` above the usual. Empty if it has no sample.
  std::optional<Answer> ask(const Step& step, double rise);
  // Far more often than chance would have it.
  [[nodiscard]] bool blames_weights() const;
  [[nodiscard]] bool mostly_blames_weights() const { return 3 * blamed_ > 2 * asked_; }
  // The sample is mostly too small a part of the model, and the weights have moved enough to be the cause.
  [[nodiscard]] bool cannot_tell() const;

 private:
  std::vector<double> sound_;
  std::optional<int64_t> sound_step_;
  int64_t asked_ = 0;
  int64_t blamed_ = 0;
  int64_t unknown_ = 0;
  double moved_share_ = 0;
};

}  // namespace whynan::training
