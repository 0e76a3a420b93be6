#pragma once

#include <unordered_map>

#include "whynan/trace/records.h"
#include "whynan/training/loss_history.h"

namespace whynan::training {

// Follows the updates of one optimizer's parameters, in their sampled elements.
//
// An optimizer's own state is never read, since each kind keeps it in another form. What an update should
// have been is worked out again from the gradients, by Adam's rule or by that of momentum.
class UpdateWatch {
 public:
  // For a step with a sample. `count` is that of the optimizer's earlier steps.
  void add(const Step& step, int64_t count);
  [[nodiscard]] std::vector<Symptom> symptoms(const LossHistory& history) const;
  [[nodiscard]] ParameterTable table() const;
  // Of the latest sample.
  [[nodiscard]] ParameterHashes hashes() const;

 private:
  struct Element {
    double value = 0;
    double mean = 0;  // of the gradient, and of its square
    double square = 0;
    double intended = 0;  // summed over the steps
    double lost = 0;
  };
  struct State {
    ParameterSummary summary;
    std::vector<Element> elements;
    int64_t first_step = 0;
    int64_t gradients = 0;
    int64_t slopes = 0;  // steps whose backward passes left a gradient other than 0
    double first_size = 0;
    uint32_t hash_before = 0;
    uint32_t hash_after = 0;
    uint32_t gradient_hash = 0;
    int64_t last_count = 0;
    // For the whole parameter:
    double intended_squares = 0;
    double lost_squares = 0;
    double lost_gain = 0;  // by how much the lost updates would lower the loss of late
    double lost_step = 0;  // the size of a typical one
    double spacing = 0;    // of the type, at those weights
    int64_t large_steps = 0;
    Symptom largest;
  };

  State& state_of(const Parameter& parameter, const Step& step, size_t first);
  static void measure(State& state, const Parameter& parameter, const Step& step, size_t first,
                      int64_t count);
  static void follow_rounding(State& state, const Parameter& parameter, const Step& step, size_t first);
  [[nodiscard]] std::optional<Symptom> too_large() const;
  [[nodiscard]] std::optional<Symptom> rounded_away(const LossHistory& history) const;
  [[nodiscard]] std::optional<Symptom> unmoved() const;
  [[nodiscard]] std::optional<Symptom> stuck_at_zero() const;

  std::vector<State> states_;
  std::unordered_map<uint64_t, size_t> places_;  // by id
};

}  // namespace whynan::training
