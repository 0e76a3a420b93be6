#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <span>
#include <vector>

#include "whynan/record/value_table.h"

namespace whynan::xla {

// Counts the steps of a program that has no optimizer object. A site is a place where it takes a gradient,
// and a round is over when a site comes again. A step is one round, or several that accumulate gradients.
class GradientSteps {
 public:
  [[nodiscard]] bool repeats(int64_t site);
  // For the next gradient of this site. If they are the very arrays of the last, no update came between.
  void weights_are(int64_t site, std::span<const Value> weights);
  // An optimizer gathers the gradients of so many rounds for each update.
  void accumulates(int64_t rounds);
  // Whether that optimizer leaves the weights alone in this round.
  [[nodiscard]] bool is_gathering();
  // The round counts, though it left the weights alone.
  void scaler_skipped();

  // What runs from now on leads up to a gradient of this site.
  void expect(int64_t site);
  // If this ends a round, that one counts only if it was not skipped.
  void begin(int64_t site, bool counts);
  // After a gradient that nothing was wrong with, and perhaps the update by it.
  void end(int64_t site, bool has_updated);
  // The last round counts too.
  void finish();
  void clear();

  // Set while only the next gradient can show what the program did about a bad one.
  std::atomic<bool> undecided = false;

 private:
  struct Weights {
    uint64_t print = 0;
    bool are_kept = false;
  };

  [[nodiscard]] bool is_in_round(int64_t site) const;
  [[nodiscard]] bool closes_step(int64_t site);
  [[nodiscard]] bool is_last_round() const;
  void count_update() const;

  std::mutex mutex_;
  std::vector<int64_t> sites_;  // of this round
  int64_t closing_site_ = -1;   // the last of the round before
  int64_t step_ = 0;
  std::map<int64_t, Weights> weights_;  // by site
  int64_t round_ = 1;                   // in this step
  int64_t usual_rounds_ = 1;            // as in the step before
  int64_t optimizer_rounds_ = 0;
};

}  // namespace whynan::xla
