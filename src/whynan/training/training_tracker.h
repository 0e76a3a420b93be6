#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "whynan/lineage/op_call.h"

namespace whynan {

// What training adds to a storage.
struct TrainingStorage : Storage {
  bool from_gradient = false;     // a gradient, or what an update made of one
  bool follows_gradient = false;  // the same, made by ops that autograd records
  // A bit for each group of parameters that gets no gradient, if these values were computed from it.
  uint64_t idle_sources = 0;
};

// Decides what a step is, and which steps were skipped. Adapters and importers report facts, and none of them
// counts. How a step shows depends on the program:
//
// - With an optimizer object, a step is one update by the first optimizer that steps, until that is freed. If
//   it gathers several gradients for an update, they are one step. A step that a loss scaler skips counts
//   too.
// - With an update written by hand, a step is all the writes to parameters that follow a gradient. It is over
//   at the next forward pass. A later write with no new gradient before it is part of the same update, so the
//   number of parameters does not matter, nor does logging between them.
// - With only functions and arrays, as in JAX, nothing is ever written. A site is a place where the program
//   takes a gradient, and a round is over when a site comes again. A step is one round, or several if they
//   leave the weights alone or an optimizer gathers them. A round with a bad loss or gradient is judged when
//   the next begins, since only the next weights show whether the program applied it or skipped it.
//
// Not thread-safe.
class TrainingTracker {
 public:
  explicit TrainingTracker(std::function<void(const LossScale&)> on_loss_scale = [](const LossScale&) {})
      : on_loss_scale_(std::move(on_loss_scale)) {}

  // The steps that are over.
  [[nodiscard]] int64_t step() const { return step_; }
  // The step that an op of this phase belongs to, if it runs now.
  [[nodiscard]] int64_t step_of(Phase phase) const {
    if (phase == Phase::kOptimizer) return step_ - (gradient_ == kApplied && !has_optimizer_ ? 1 : 0);
    return step_ + (updating_ && phase != Phase::kBackward ? 1 : 0);
  }
  [[nodiscard]] bool trains() const { return trains_; }
  [[nodiscard]] bool has_optimizer() const { return has_optimizer_; }
  // The program has ended.
  void finish();

  // Optimizer objects. An `id` is not 0, and differs between those that are alive.

  struct Optimizer {
    uint64_t id = 0;
    int64_t rounds = 0;  // the gradients that it gathers for an update, if it does
  };
  void optimizer_made();
  void optimizer_freed(uint64_t id);
  // It was given a gradient. Nothing orders a graph's counter after the rest of its step, so `in_graph` puts
  // the step off until `graph_ended`.
  void optimizer_stepped(const Optimizer& optimizer, bool in_graph = false);
  void graph_ended();

  void scaler_found(double scale);
  void scaler_skipped(int64_t step, double scale);
  // The same, where the optimizer does not report that step.
  void scaler_skipped_optimizer(double scale, bool in_graph);

  // Updates written by hand.

  void forward_began();
  void gradient_taken();
  // `node` tells the writes of a graph apart, or is 0.
  void parameter_written(int64_t node = 0);
  // For a dump, which may lack the gradients: a step is an update of the first variable that had one.
  void variable_updated(int64_t variable);
  // These find such facts in eager ops. Each storage is a TrainingStorage.
  void parameter_read(TrainingStorage& storage);
  void op_ran(const OpCall& call, bool is_differentiable);

  // Rounds, for programs of functions and arrays.

  struct Tensor {
    std::shared_ptr<void> handle;  // the adapter's, which it gets back in a Harm
    bool is_finite = true;
    bool has_origins = false;
    bool from_gradient = false;
    size_t rank = 0;
    int64_t elements = 0;
  };
  // The adapter shows these to lineage before it reports another fact, so that they get the right step.
  struct Harm {
    SinkKind kind{};
    uint32_t stack = 0;
    std::string op;
    std::vector<std::shared_ptr<void>> tensors;
    bool is_loss = false;
  };
  using Harms = std::vector<Harm>;

  void optimizer_gathers(int64_t rounds) { optimizer_rounds_ = rounds; }
  // For the site's next gradient. `identity` stays the same only if the weights are the very same arrays.
  void weights_are(int64_t site, uint64_t identity);
  // What runs from now on leads up to a gradient of this site.
  void gradient_expected(int64_t site);
  // One of these comes before `gradient_began`, unless all is well. `content` is a hash of the weights.
  [[nodiscard]] Harms weights_seen(int64_t site, std::span<const Tensor> weights, uint64_t content,
                                   uint32_t stack);
  [[nodiscard]] Harms weights_unseen(int64_t site);
  // Whether a new round begins with it.
  bool gradient_began(int64_t site);
  // With finite results. `has_updated` if the same call applied it.
  void gradient_ended(int64_t site, bool has_updated);
  // `scale` is the plain number that the loss was last multiplied by, or 0.
  [[nodiscard]] Harms loss_seen(const Tensor& loss, double scale, uint32_t stack);
  void half_gradient_overflowed() { round_.overflowed_half = true; }
  // The program asks whether it is finite.
  void tensor_tested(const Tensor& tensor, uint32_t stack);
  // The sum of a weight and something else.
  void weight_moved(const Tensor& sum, uint32_t stack);
  // The results of a compiled call that took a gradient.
  void call_returned(std::span<const Tensor> results);
  [[nodiscard]] Harms no_gradient_follows();

  // Whether only the next gradient can show what the program did about a bad one.
  [[nodiscard]] bool is_undecided() const { return round_.is_bad(); }
  [[nodiscard]] bool is_bad_loss(const Tensor& tensor) const;

 private:
  // The latest gradient. An update that began with it may still be under way, or be over.
  enum Gradient : uint8_t { kNone, kFresh, kInUse, kApplied };
  struct Noted {
    std::shared_ptr<void> tensor;
    uint32_t stack = 0;
  };
  // What has gone wrong since a round was last judged.
  struct Round {
    std::vector<Noted> losses, tested, updates;
    std::map<int64_t, uint64_t> contents;  // of the weights, by site, where they were seen
    double scale = 0;
    bool overflowed_half = false;
    bool guards_itself = false;  // a compiled call tested its values, and returned no bad update

    [[nodiscard]] bool is_bad() const { return !losses.empty() || !tested.empty() || !updates.empty(); }
  };
  struct Weights {
    uint64_t identity = 0;
    bool are_kept = false;
  };

  void count_due_steps();
  void begin_update();
  [[nodiscard]] bool is_in_round(int64_t site) const;
  [[nodiscard]] bool is_last_round() const;
  [[nodiscard]] bool ends_step(int64_t site);
  void count_round();
  [[nodiscard]] bool is_scaled() const;
  // Whether the round counts.
  bool judge_round(bool is_skipped, bool is_applied, Harms& harms);

  std::function<void(const LossScale&)> on_loss_scale_;
  int64_t step_ = 0;
  bool trains_ = false;
  bool has_scaler_ = false;
  int64_t round_number_ = 1;      // in this step
  int64_t optimizer_rounds_ = 0;  // in each step, if an optimizer gathers gradients

  bool has_optimizer_ = false;
  uint64_t counted_optimizer_ = 0;
  int64_t due_steps_ = 0;

  Gradient gradient_ = kNone;
  bool updating_ = false;
  int64_t first_node_ = 0;  // of this update
  std::optional<int64_t> first_variable_;
  bool rebinds_ = false;         // the program makes new parameters, in place of writing the old ones
  bool has_new_values_ = false;  // it has combined a parameter with the latest gradient

  std::vector<int64_t> sites_;          // of this round
  int64_t closing_site_ = -1;           // the last of the round before
  int64_t step_of_round_ = 0;           // as this round began
  int64_t usual_rounds_ = 1;            // as in the step before
  std::map<int64_t, Weights> weights_;  // by site
  Round round_;
  bool has_seen_weights_ = false;
  bool round_is_skipped_ = false;
  bool last_round_counts_ = false;
  int64_t skips_ = 0;  // in a row
  // Bad losses that left the weights alone with no test, and their step, which may be gathering gradients.
  std::vector<Noted> passed_over_;
  int64_t passed_over_step_ = 0;
};

}  // namespace whynan
