#include "whynan/lineage/estimates.h"

#include <algorithm>

#include "whynan/lineage/operand_values.h"

namespace whynan {
namespace {

using namespace op_flag;
using Operands = std::array<double, 2>;

bool has_overflowed(const OpCall& call, size_t input) {
  return std::any_of(call.sources.begin(), call.sources.end(), [&](const Source& source) {
    return source.operand == input && source.origin->is_overflowed_infinity();
  });
}

double true_size_of(const Operand& input) {
  const Taint* taint = input.storage != nullptr ? input.storage->taint.get() : nullptr;
  return taint != nullptr && taint->true_size > 0 ? taint->true_size : info(input.view.dtype).largest;
}

double largest_of(const Operand& input) {
  if (input.storage == nullptr) return load_at(input.view, 0);
  return input.health.knows(Health::kLargest) ? input.health.largest : input.storage->largest;
}

// The inputs that a formula takes: a copy's target is not among them.
template <class Value>
std::optional<Operands> operands_of(const OpCall& call, const Value& value_of_input) {
  Operands operands{};
  size_t count = 0;
  for (size_t input = 0; input < call.inputs.size(); ++input) {
    if (call.inputs[input].unread) continue;
    const std::optional<double> value = value_of_input(input);
    if (!value || count == operands.size() || info(call.inputs[input].view.dtype).kind == DTypeKind::kComplex)
      return std::nullopt;
    operands[count++] = *value;
  }
  return operands;
}

std::optional<double> by_formula(const OpCall& call, const std::optional<Operands>& operands) {
  if (call.op.formula == nullptr || !operands) return std::nullopt;
  return call.op.formula((*operands)[0], (*operands)[1]);
}

}  // namespace

std::optional<double> true_value_at(const OpCall& call, ShapeView shape, size_t position) {
  if (!call.op.is(kElementwise)) return std::nullopt;
  return by_formula(call,
                    operands_of(call, [&](size_t input) { return input_at(call, input, shape, position); }));
}

double estimate_true_size(const OpCall& call, const Operand& output) {
  const std::optional<size_t> position = call.op.is(kElementwise) ? first_of(output, kPosInf) : std::nullopt;
  const auto size_at = [&](size_t input) -> std::optional<double> {
    const std::optional<double> value = input_at(call, input, output.view.shape, *position);
    if (has_overflowed(call, input) && std::isinf(value.value_or(HUGE_VAL)))
      return true_size_of(call.inputs[input]);
    return value.value_or(largest_of(call.inputs[input]));
  };
  if (const auto result = position ? by_formula(call, operands_of(call, size_at)) : std::nullopt)
    return std::abs(*result);

  double carried = 0;
  double largest = 0;
  for (size_t input = 0; input < call.inputs.size(); ++input) {
    const Operand& operand = call.inputs[input];
    if (has_overflowed(call, input)) carried = std::max(carried, true_size_of(operand));
    if (operand.storage != nullptr && operand.has_values()) largest = std::max(largest, largest_of(operand));
  }
  // An op like a norm overflows in its squares, while its result is about as large as its inputs.
  return carried > 0 || call.op.is(kArithmetic) ? carried : largest;
}

double estimate_lost_quotient(const OpCall& call, const Source& divisor) {
  const auto quotient = [&](double divisor_value, const Witness* at) {
    const auto value = [&](size_t input) -> std::optional<double> {
      if (input == divisor.operand) return divisor_value;
      return at != nullptr && at->inputs[input] ? at->inputs[input] : largest_of(call.inputs[input]);
    };
    return std::abs(by_formula(call, operands_of(call, value)).value_or(0));
  };
  const auto witness = std::find_if(call.witnesses.begin(), call.witnesses.end(), [&](const Witness& one) {
    return one.result == 0 && one.inputs[divisor.operand] == value_of(divisor.origin->value_class);
  });
  const bool is_seen = witness != call.witnesses.end();
  const bool could_be_seen = !call.witnesses.empty() && call.witnesses[0].inputs[divisor.operand];
  if (could_be_seen ? !is_seen : quotient(HUGE_VAL, nullptr) != 0) return 0;
  // What overflows a norm is the largest of the values that it divides. An exponential has no such tie.
  const bool is_exponential = divisor.origin->birth->exponential;
  if (is_exponential && !is_seen) return 0;
  return quotient(true_size_of(call.inputs[divisor.operand]), is_exponential ? &*witness : nullptr);
}

}  // namespace whynan
