#pragma once

#include <deque>

#include "whynan/lineage/ledger.h"
#include "whynan/lineage/op_call.h"

namespace whynan {

// A floating-point error that a library outside the runtime, such as NumPy, reported.
struct OutsideError {
  Moment moment;
  BirthKind kind = BirthKind::kDomain;
  OpTraits op;
};

// Gives an origin to the non-finite values that no watched op wrote.
class Arrivals {
 public:
  explicit Arrivals(Ledger& ledger) : ledger_(ledger) {}

  void note(const OutsideError& error);
  void forget_errors() { errors_.clear(); }
  // Scans the operand, and adopts what it finds.
  void scan(const Operand& operand, const Moment& now);
  // The origin of a non-finite scalar argument.
  OriginPtr adopt_scalar(const OpCall& call, double value);
  // Adds the operand's non-finite values to `sources`.
  void collect(const Operand& operand, size_t index, const Moment& now, std::vector<Source>& sources);

 private:
  OriginPtr receive(const Receipt& receipt, const Operand& operand, ValueClass kind, size_t position);
  void replace_hidden_origins(const Operand& operand);
  void adopt(const Operand& operand, ValueClass kind, const Moment& now);
  [[nodiscard]] const OutsideError* cause_of(double value, const Moment& arrival) const;

  Ledger& ledger_;
  std::deque<OutsideError> errors_;
};

}  // namespace whynan
