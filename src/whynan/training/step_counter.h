#pragma once

#include <cstdint>

namespace whynan {

// The number of updates so far: an optimizer's where the program has one, else those written by hand.
class StepCounter {
 public:
  [[nodiscard]] int64_t step() const { return step_; }
  // A forward op after an update by hand is of the next step, though no graph shows that yet.
  [[nodiscard]] int64_t forward_step() const { return step_ + (updating_ ? 1 : 0); }
  [[nodiscard]] bool trains() const { return trains_; }
  [[nodiscard]] bool has_optimizer() const { return has_optimizer_; }

  // What looked like an update by hand was that optimizer's work, which it counts itself.
  void expect_optimizer() {
    has_optimizer_ = trains_ = true;
    updating_ = false;
  }
  void optimizer_stepped() {
    ++step_;
    updating_ = false;
  }

  void backward_ran() { trains_ = true; }
  void weight_updated() { updating_ = !has_optimizer_; }
  // An update by hand may take many ops; it is over once the next graph is built.
  void update_over() {
    step_ += updating_ ? 1 : 0;
    updating_ = false;
  }

 private:
  int64_t step_ = 0;
  bool trains_ = false;
  bool has_optimizer_ = false;
  bool updating_ = false;
};

}  // namespace whynan
