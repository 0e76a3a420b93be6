#include "whynan/lineage/operand_values.h"

#include <algorithm>

#include "whynan/health/scan.h"

namespace whynan {

Health check_of(const Operand& operand) {
  return operand.is_readable() ? check(operand.view, {.threads = 1}) : summary_of(operand);
}

Health summary_of(const Operand& operand) {
  if (operand.is_readable()) return summarize(operand.view, {.threads = 1});
  const Taint* taint = operand.storage->taint.get();
  if (operand.health.knows(Health::kFlags) || taint == nullptr || !taint->describes(operand))
    return operand.health;
  return taint->health;
}

std::optional<size_t> first_of(const Operand& operand, ValueClass kind) {
  if (operand.is_readable()) return first_of(operand.view, kind);
  if (operand.landmarks == nullptr || !holds(operand.health, kind)) return std::nullopt;
  return operand.landmarks->first[kind];
}

double first_value_of(const Operand& operand, ValueClass kind, size_t position) {
  if (operand.is_readable()) return value_at(operand.view, operand.view.shape, position);
  return kind == kNan ? operand.landmarks->first_nan : value_of(kind);
}

std::optional<double> input_at(const OpCall& call, size_t input, ShapeView shape, size_t position) {
  const Operand& operand = call.inputs[input];
  // The shape of an input that is not read may be any, and so may that of one from a damaged dump.
  const bool fits = broadcasts_to(operand.view.shape, shape);
  if (operand.lost || (!fits && (operand.unread || operand.is_readable()))) return std::nullopt;
  if (operand.is_readable()) return value_at(operand.view, shape, position);
  const auto witness = std::find_if(call.witnesses.begin(), call.witnesses.end(),
                                    [&](const Witness& one) { return one.position == position; });
  if (witness != call.witnesses.end() && witness->inputs[input]) return witness->inputs[input];
  const Health& health = operand.health;
  if (!health.knows(Health::kRange)) return std::nullopt;
  if (health.count != 1 && (health.has_non_finite() || health.min != health.max)) return std::nullopt;
  for (const ValueClass kind : kBadClasses) {
    if (holds(health, kind)) return value_of(kind);
  }
  return health.min;
}

}  // namespace whynan
