#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <vector>

namespace whynan::xla {

// Counts the steps of a program that has no optimizer object. A site is a place where it takes a gradient,
// and a step is over when a site comes round again.
class GradientSteps {
 public:
  [[nodiscard]] bool repeats(int64_t site);
  // If this ends a step, that one counts only if it `updated` the weights.
  void begin(int64_t site, bool updated);
  // After a gradient that nothing was wrong with.
  void end(int64_t site);
  void clear();

  // Set while only the next gradient can show what the program did about a bad one.
  std::atomic<bool> undecided = false;

 private:
  std::mutex mutex_;
  std::vector<int64_t> sites_;  // of this step
  int64_t closing_site_ = -1;   // the last of the step before
  int64_t step_ = 0;
};

}  // namespace whynan::xla
