#include "whynan/replay/compiled_call.h"

#include <algorithm>

namespace whynan {

bool CompiledCall::gives_non_finite() const {
  return std::ranges::any_of(outputs, [](const Operand& output) { return output.health.has_non_finite(); });
}

bool CompiledCall::takes_only_masks() const { return are_masks(taken); }

std::vector<OriginPtr> origins_in(std::span<const Operand> tensors) {
  std::vector<OriginPtr> origins;
  for (const Operand& tensor : tensors) {
    if (tensor.storage == nullptr || !tensor.storage->taint || !tensor.has_values()) continue;
    for (OriginPtr& origin : tensor.storage->taint->contents(tensor).origins)
      origins.push_back(std::move(origin));
  }
  return origins;
}

CompiledCall::Origins origins_by_class(const Operand& tensor) {
  CompiledCall::Origins origins;
  for (const OriginPtr& origin : origins_in({&tensor, 1})) {
    OriginPtr& kept = origins[origin->value_class];
    if (!kept || blamed_before(*origin, *kept)) kept = origin;
  }
  return origins;
}

bool are_masks(std::span<const OriginPtr> origins) {
  return std::ranges::all_of(
      origins, [](const OriginPtr& origin) { return !origin || origin->is_deliberate_infinity(); });
}

}  // namespace whynan
