#pragma once

#include <utility>

#include "whynan/training/divergence_watch.h"
#include "whynan/training/idle_watch.h"
#include "whynan/training/spike_watch.h"
#include "whynan/training/update_watch.h"

namespace whynan::training {

// Judges training that stays finite.
//
// An adapter reports each loss that a backward pass starts from, and each step of an optimizer. The losses
// since the last step belong to the optimizer that steps next. Where `wants_sample` says so, a step comes
// with a sample of its weights and gradients: the first steps, a few later ones, and those around a rise of
// the loss. The results are records for the journal. A symptom that stops holding is withdrawn.
//
// Not thread-safe.
class TrainingHealth {
 public:
  // Whether it is a jump, for which the adapter may try the batch's rows. `scale` is the factor by which the
  // gradients are too large, as under a loss scaler.
  bool add_loss(double loss, double scale, uint32_t site);
  void add_trial(RowTrial trial) { trial_ = std::move(trial); }
  // For the optimizer's next step. An `id` differs between the optimizers that are alive.
  [[nodiscard]] bool wants_sample(uint64_t id) const;
  void add_step(uint64_t id, Step step, uint32_t site, bool has_ranks);
  // The losses since the last step led to none.
  void skip_step();
  void optimizer_freed(uint64_t id);

  IdleWatch& idle() { return idle_; }
  // After a survey by `idle`.
  void surveyed(uint32_t site);
  // Before a verdict.
  void settle();
  std::vector<Record> take_records() { return std::exchange(records_, {}); }

 private:
  struct Optimizer {
    int64_t number = 0;
    int64_t steps = 0;
    int64_t first_samples = 0;
    int64_t extra_samples = 0;
    int64_t summarised_steps = 0;  // when its table was last written
    int64_t settled_steps = 0;
    int64_t alternations = 0;  // how often another optimizer has stepped between two of its steps
    uint32_t site = 0;
    uint32_t loss_site = 0;
    double rate = 0;
    bool is_warming_up = false;
    LossHistory losses;
    DivergenceWatch divergence;
    SpikeWatch spikes;
    UpdateWatch updates;
    StepSummary summary;
    int64_t summed_losses = 0;
    std::vector<Symptom> written;
  };

  void judge_loss(Optimizer& optimizer, Step& step);
  void summarise(Optimizer& optimizer, const Step& step);
  void end_summary(Optimizer& optimizer);
  void write_table(Optimizer& optimizer);
  void write_symptoms(Optimizer& optimizer, bool is_settled);
  void write_changes(std::vector<Symptom>& written, std::vector<Symptom> now, bool with_figures);
  void settle(Optimizer& optimizer);

  std::map<uint64_t, Optimizer> optimizers_;
  int64_t optimizer_count_ = 0;
  uint64_t last_with_loss_ = 0;
  IdleWatch idle_;
  std::vector<Symptom> written_idle_;
  // Since the last step:
  double loss_sum_ = 0;
  int64_t passes_ = 0;
  double scale_ = 1;
  uint32_t loss_site_ = 0;
  double highest_loss_ = 0;
  bool has_jumped_ = false;
  std::optional<RowTrial> trial_;
  std::vector<Record> records_;
};

}  // namespace whynan::training
