#pragma once

#include <atomic>

#include "whynan/lineage/ledger.h"
#include "whynan/lineage/op_call.h"

namespace whynan {

// Finds the sinks: the places where a non-finite value is used or vanishes. It enters each as a fact, with
// what is known of the value. Whether that did harm is for the policy to say.
class SinkFinder {
 public:
  explicit SinkFinder(Ledger& ledger) : ledger_(ledger) {}

  // For an op with a non-finite input: decisions, tests, escapes and absorbed values.
  void inspect(const OpCall& call);
  // For a tensor that is read: indices that a NaN picked do their harm now.
  void inspect_indices(const Operand& tensor, Moment now);
  // For each op that reads the outcome of a comparison with NaN. Returns what its outputs carry on.
  std::shared_ptr<const Comparison> follow_comparison(const OpCall& call);
  [[nodiscard]] bool has_met_comparison() const { return has_met_comparison_; }
  // For a tensor that leaves the runtime.
  void inspect_outcome(const Operand& tensor, const Moment& now);
  // For a norm with finite results: its variance may have overflowed inside the kernel.
  void inspect_norm(const OpCall& call);
  // For an op that has raised an error. Only one that `checks_values` is known to have raised it for a value.
  void inspect_failure(const OpCall& call, bool checks_values);
  // For a value that unknown code may have read.
  void note_unseen_use(const Origin& origin, const Moment& now);
  void note_unseen_uses(const Storage& storage, const Moment& now);
  // A factorisation has refused a finite matrix.
  void note_refusal(const OpCall& call);
  void inspect_crash(const Moment& now);
  // `sink` says what `tensor` is to the program.
  void inspect_arrival(const Operand& tensor, OriginPtr origin, const Moment& now, Sink sink);
  // `intent` is for a caller that knows more than the origin shows.
  void report(const Origin& origin, const Moment& now, Sink sink, std::optional<Intent> intent = {});

  // From then on nearly every value is NaN, and following each one would tell nothing more.
  [[nodiscard]] bool weights_are_ruined() const { return weights_are_ruined_; }
  void forget() { weights_are_ruined_ = false; }

 private:
  void inspect_decision(const OpCall& call);
  void inspect_unknown_code(const OpCall& call);
  void inspect_empty_row(const OpCall& call);
  void inspect_test(const OpCall& call);
  void inspect_erasure(const OpCall& call);
  void inspect_overflow(const OpCall& call, const Source& source);

  Ledger& ledger_;
  std::atomic<bool> weights_are_ruined_ = false;
  bool has_met_comparison_ = false;
  OriginPtr last_tested_;
  Moment last_test_;
};

}  // namespace whynan
