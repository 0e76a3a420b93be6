#pragma once

#include <map>

#include "whynan/trace/records.h"
#include "whynan/training/sample.h"

namespace whynan::training {

// A parameter that asks for a gradient, as it stands before a backward pass.
struct Trainable {
  uint64_t id = 0;
  std::string name;
  DType dtype = DType::kUnknown;
  int64_t picked = 0;
  int64_t version = 0;         // it changes with a write, if the runtime counts those
  bool is_in_graph = false;    // this pass will give it a gradient
  bool is_blocked = false;     // only by way of an op whose derivative is 0, such as rounding
  bool reaches_loss = false;   // by its values, with or without a derivative
  bool has_optimizer = false;  // with a rate above 0
  bool looks_fixed = false;    // it was loaded, or its module is in evaluation mode
};

// Finds parameters that the loss depends on, and that never change. It takes a survey of them all now and
// then.
class IdleWatch {
 public:
  void pass_began() { ++passes_; }
  void optimizer_stepped() { ++steps_; }
  // The program has made an optimizer, or added to one.
  void start_over() { first_pass_ = passes_; }
  void note_gradient(uint64_t id, bool is_zero) { stepped_[id] |= !is_zero; }

  [[nodiscard]] bool wants_survey() const;
  // `values` are their picked elements. With no pass to follow, it only looks for changes.
  void survey(std::span<const Trainable> parameters, std::span<const double> values, int64_t step,
              bool has_pass);
  [[nodiscard]] const std::optional<Symptom>& symptom() const { return symptom_; }

 private:
  struct State {
    Trainable first;
    uint32_t hash = 0;
    int64_t first_step = 0;
    int64_t first_pass = 0;  // at which the loss depended on it
    int64_t steps_before = 0;
    int64_t sightings = 0;
    bool has_changed = false;
    bool was_in_graph = false;
    bool has_optimizer = false;  // or had one, which the program has freed
  };

  [[nodiscard]] std::optional<SymptomReason> reason_for(const State& state, const Trainable& now) const;

  std::map<uint64_t, State> states_;
  std::map<uint64_t, bool> stepped_;  // with a gradient; true if one was not 0
  int64_t passes_ = 0;
  int64_t first_pass_ = 0;
  int64_t steps_ = 0;
  bool steps_copies_ = false;    // an optimizer has master weights or shards, in place of the model's own
  bool writes_by_hand_ = false;  // the program itself sets some parameters that no optimizer has
  std::optional<Symptom> symptom_;
  uint64_t named_ = 0;
};

}  // namespace whynan::training
