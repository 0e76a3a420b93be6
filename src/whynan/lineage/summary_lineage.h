#pragma once

#include <span>

#include "whynan/lineage/ledger.h"
#include "whynan/ops/op_rule.h"

// Lineage for runs of which only each tensor's summary is left. A tensor has one origin for each class of
// value, so every claim is an inference.
namespace whynan {

using Origins = std::array<OriginPtr, 3>;  // by ValueClass

// Keeps, for each class, the origin that takes the blame.
void absorb(Origins& origins, const Origins& more);
inline bool any(const Origins& origins) { return origins[kNan] || origins[kPosInf] || origins[kNegInf]; }

struct SummarisedValue {
  ValueId id;
  DType dtype = DType::kUnknown;
  std::optional<Shape> shape;
  Health health;
  bool flagged = false;  // some element is not finite, and the record does not say how
  std::string elements;  // in row-major order, if they were recorded and are few
  // All its elements, if `health` is only their check. Few healthy values are ever evidence.
  const void* unsummarised = nullptr;
  Origins origins;

  [[nodiscard]] Health summary() const;
  [[nodiscard]] bool is_bad() const { return flagged || health.has_non_finite(); }
};

// What is known of one input of an op.
struct Inflow {
  // Why the input may hold a non-finite value that no record shows; the later, the graver.
  enum Doubt : uint8_t { kNone, kFromCaller, kFromOutside, kUnrecorded };

  const SummarisedValue* value = nullptr;  // the operand, if it was recorded
  uint32_t producer = 0;
  Origins origins;
  Origins possible;  // these may have come in by a way that was not recorded, such as a call
  Doubt doubt = kNone;
  uint32_t entry = 0;  // the site where a value from outside or from a caller came in
};

struct SummarisedOp {
  OpTraits traits;
  Moment moment;
  std::span<const Inflow> inputs;
  bool is_constant = false;
  const TensorView* elements = nullptr;  // of the output, if they were recorded
};

class SummaryLineage {
 public:
  explicit SummaryLineage(Ledger& ledger) : ledger_(ledger) {}

  // Gives an origin to each class of non-finite value in `output`.
  void follow(const SummarisedOp& op, SummarisedValue& output);
  // The program uses `value` as `kind`.
  void judge(SinkKind kind, const Moment& now, const SummarisedValue& value, const std::string& name = "");

  [[nodiscard]] bool weights_are_ruined() const { return weights_are_ruined_; }

 private:
  OriginPtr origin_of(const SummarisedOp& op, const SummarisedValue& output, ValueClass kind);
  OriginPtr give_birth(const SummarisedOp& op, const SummarisedValue& output, ValueClass kind);

  Ledger& ledger_;
  OriginPtr unrecorded_;  // one lost birth is all that can be told apart
  bool weights_are_ruined_ = false;
};

}  // namespace whynan
