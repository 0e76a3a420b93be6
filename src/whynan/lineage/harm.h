#pragma once

#include <atomic>

#include "whynan/lineage/ledger.h"
#include "whynan/lineage/op_call.h"

namespace whynan {

// Finds the places where a non-finite value may do harm. Whether it did is for analysis to say.
class Harm {
 public:
  explicit Harm(Ledger& ledger) : ledger_(ledger) {}

  // For an op with a non-finite input: decisions, tests, escapes and absorbed values.
  void inspect(const OpCall& call);
  // For a tensor that is read: indices that a NaN picked do their harm now.
  void inspect_indices(const Operand& tensor, Moment now);
  void inspect_failure(const OpCall& call);
  void inspect_crash(const Moment& now);
  // `sink` says what `tensor` is to the program.
  void inspect_arrival(const Operand& tensor, OriginPtr origin, const Moment& now, Sink sink);
  void report(const Origin& origin, const Moment& now, Sink sink);

  // Whether weights, optimizer state or buffers may hold this value for good, as they do a mask.
  static bool may_be_kept(const Origin& origin);

  // From then on nearly every value is NaN, and following each one would tell nothing more.
  [[nodiscard]] bool weights_are_ruined() const { return weights_are_ruined_; }
  void forget() { weights_are_ruined_ = false; }

 private:
  void inspect_decision(const OpCall& call);
  void inspect_test(const OpCall& call);
  void inspect_erasure(const OpCall& call);
  void inspect_overflow(const OpCall& call, const Source& source);

  Ledger& ledger_;
  std::atomic<bool> weights_are_ruined_ = false;
  OriginPtr last_tested_;
  Moment last_test_;
};

}  // namespace whynan
