#pragma once

#include <string>
#include <utility>

#include "whynan/lineage/arrivals.h"
#include "whynan/lineage/sink_finder.h"

namespace whynan {

// Follows every non-finite value from its birth to its sinks.
//
// Each non-finite element has an origin, which is kept with the tensor's memory, so that views share it and
// overwriting clears it. After an op, each bad element of the output takes the origin of the input element
// that it follows from. If there is none, the op has given birth. Where an op mixes elements, it is run again
// with one birth at a time, to see which reaches what. A finite tensor has no origins, and costs nothing
// here.
//
// It enters births and sinks in a Ledger, and judges neither. It knows no runtime, and is not thread-safe.
class Lineage {
 public:
  explicit Lineage(Ledger& ledger) : ledger_(ledger), arrivals_(ledger), sinks_(ledger) {}

  // Whether an op's outputs need no check before `after`.
  static bool skips_check(const OpTraits& op) {
    return op.is(op_flag::kAllocates | op_flag::kIntroduces | op_flag::kExchanges);
  }

  // Whether such an op's output is scanned all the same.
  static bool scans_on_arrival(const OpTraits& op, const Operand& output);
  // Marks the inputs that the op does not read, and drops the traits that its shapes rule out.
  static void settle_traits(OpCall& call);

  // What is known now of a host tensor, for an op that is followed later.
  Storage snapshot(const Operand& input, const Moment& now);

  // An op that writes in place is announced before it runs, while its operands are intact.
  SavedInputs before(OpCall& call);
  // Each output's `health` is filled in. `saved` is null unless `before` was called.
  void after(OpCall& call, SavedInputs* saved);
  // The op threw an error.
  void failed(OpCall& call);
  // Unknown code has got the address of this memory, and may use it at any time.
  void lend(Storage& storage, const Moment& now);

  // Tensors that the program uses as `kind`; `names` is empty or has one for each.
  void judge(SinkKind kind, const Moment& now, std::span<Operand> tensors,
             std::span<const std::string> names);
  // The program dies of an exception.
  void crashed(const Moment& now) { sinks_.inspect_crash(now); }
  void note(const OutsideError& error) { arrivals_.note(error); }

  // Whether a value that no weight or buffer may hold was stored since the buffers were last judged.
  // These three alone may be asked from any thread.
  [[nodiscard]] bool suspects_state() const { return suspicion_ && !sinks_.weights_are_ruined(); }
  [[nodiscard]] bool weights_are_ruined() const { return sinks_.weights_are_ruined(); }
  [[nodiscard]] bool has_lent_memory() const { return has_lent_memory_; }
  void note_buffers_judged() { suspicion_ = false; }
  // Starts afresh for a new verdict.
  void forget() { sinks_.forget(); }
  // For a new recording, whose values no earlier error can be known to have made.
  void forget_outside_errors() { arrivals_.forget_errors(); }

 private:
  void find_sources(OpCall& call, bool in_place);
  void look_again(OpCall& call);
  void add_scalars(OpCall& call);
  void introduce(const OpCall& call);
  void follow(OpCall& call);
  void note_loans(const OpCall& call);
  void store(const OpCall& call, const Operand& output, const Labels& labels);

  Ledger& ledger_;
  Arrivals arrivals_;
  SinkFinder sinks_;
  std::atomic<bool> suspicion_ = false;
  std::atomic<bool> has_lent_memory_ = false;
};

}  // namespace whynan
