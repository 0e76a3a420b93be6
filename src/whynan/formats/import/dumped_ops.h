#pragma once

#include <span>

#include "whynan/lineage/sink_finder.h"

namespace whynan::tfdbg {

using Origins = std::array<OriginPtr, 3>;  // by ValueClass

// Keeps, for each class, the origin that takes the blame.
void absorb(Origins& origins, const Origins& more);
inline bool any(const Origins& origins) { return origins[kNan] || origins[kPosInf] || origins[kNegInf]; }
// Whether any is more than a mask.
inline bool is_computed(const Origins& origins) {
  return std::ranges::any_of(origins,
                             [](const OriginPtr& one) { return one && !one->is_deliberate_infinity(); });
}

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
  // Why the input may hold a non-finite value that no record shows; later ones are more serious.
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

// Hands a dump's ops and uses to lineage, as calls whose operands are only summaries.
//
// Lineage finds the origins, the births and the sinks, as it does for a watched program. This adds what only
// a dump leaves open: whether a flag stands for NaN or an infinity, and whether a value came in with an input
// that has no record. A tensor has one origin for each class of value, so every claim is an inference.
class DumpedOps {
 public:
  explicit DumpedOps(Ledger& ledger) : ledger_(ledger), sinks_(ledger) {}

  // Gives an origin to each class of non-finite value in `output`.
  void follow(const SummarisedOp& op, SummarisedValue& output);
  // An op with these flags turns `value` into indices or truth values, of which a dump has no summary.
  void read_by(uint32_t flags, const Moment& now, const SummarisedValue& value);
  // The program uses `value` as `kind`.
  void use_as(SinkKind kind, const Moment& now, const SummarisedValue& value, const std::string& name = "");

  [[nodiscard]] bool weights_are_ruined() const { return sinks_.weights_are_ruined(); }

 private:
  OriginPtr unseen_origin(const SummarisedOp& op, const SummarisedValue& output, const Birth& examined);

  Ledger& ledger_;
  SinkFinder sinks_;
  OriginPtr unrecorded_;  // one lost birth is all that can be told apart
};

}  // namespace whynan::tfdbg
