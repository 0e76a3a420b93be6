#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>

#include "whynan/lineage/origin.h"
#include "whynan/ops/probe_planner.h"
#include "whynan/record/tracked_storage.h"
#include "whynan/tensor/tensor_view.h"

namespace whynan {

// Decides which calls of one compiled program are replayed op by op, for every runtime.
//
// A suspect call is replayed unless it looks like earlier ones, whose outcome then stands in for it. A call
// that shows nothing wrong gets a spot check now and then, if the program can hide harm. Both draw on budgets
// that are counted in ops and never in time, so the same calls are replayed on any machine.
class ReplayCache {
 public:
  using Signature = std::vector<int64_t>;
  using Origins = std::array<OriginPtr, 3>;  // for each class

  struct Program {
    int64_t ops = 1;
    Risk risk = Risk::kNone;    // of harm that neither its results nor its probes show
    int64_t held_elements = 0;  // of weights that are not among a call's inputs
  };

  struct Input {
    TensorView view;
    std::optional<double> largest;  // if it is known, the input is not read
  };

  struct Outcome {
    std::vector<Origins> origins;  // of each output
    // Of each output that a NaN has decided, such as an index: a record with just that. Null for any other.
    std::vector<std::shared_ptr<const TrackedStorage>> decided;
    bool is_plain = false;  // nothing but masks, so a call that it stands in for is no gap
  };

  explicit ReplayCache(Program program) : program_(program) {}

  // Only a replay shows how many ops a program with loops runs.
  void count_ops(int64_t ops);

  // Empty if the call, whose inputs have so many `elements`, is to be replayed.
  std::optional<Outcome> stand_in_for(const Signature& signature, int64_t elements);
  // After the replay.
  void remember(const Signature& signature, Outcome outcome);
  // A NaN has decided a finite result. It does harm only if the program reads it, which may be in any call.
  void note_hidden_nan() { has_hidden_nan_ = true; }
  // For a call whose results are fine, or look like an earlier one's. That call's infinities may hide new
  // ones.
  bool is_spot_check_due(std::span<const Input> inputs, bool gives_non_finite = false);

 private:
  struct Entry {
    Outcome outcome;
    uint64_t calls = 0;
  };

  // What one input has held in any call so far.
  struct Range {
    double largest = 1;
    double least_largest = 0;  // of the calls in which it was not all zero
    uint32_t features = 0;
  };

  [[nodiscard]] int64_t cost_of(int64_t elements) const;

  std::mutex mutex_;
  Program program_;
  std::map<Signature, Entry> seen_;
  std::vector<Range> ranges_;
  std::atomic<bool> has_hidden_nan_ = false;
  uint64_t clean_calls_ = 0;
  uint64_t calls_with_bad_inputs_ = 0;
  int64_t spent_on_repeats_ = 0;
  int64_t spent_on_spot_checks_ = 0;
};

}  // namespace whynan
