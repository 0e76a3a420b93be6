#include "whynan/lineage/true_values.h"

#include <algorithm>

namespace whynan {
namespace {

// These bound the memory that an explanation may take from the program.
constexpr int64_t kMaxRerunElements = int64_t{1} << 25U;
constexpr int64_t kMaxTrueValues = int64_t{1} << 18U;

bool has_formula(const OpCall& call) {
  return call.op.formula != nullptr && call.op.is(op_flag::kElementwise) && call.outputs[0].is_readable() &&
         call.inputs.size() <= 2 &&
         std::none_of(call.inputs.begin(), call.inputs.end(), std::mem_fn(&Operand::unread));
}

// For a runtime that cannot run an op again.
void rerun_by_formula(const OpCall& call, std::span<double* const> stand_ins, std::span<double> result) {
  std::array<std::vector<double>, 2> operands;
  for (size_t index = 0; index < call.inputs.size(); ++index) {
    const TensorView& input = call.inputs[index].view;
    operands[index] = values_of(
        stand_ins[index] != nullptr ? TensorView{stand_ins[index], DType::kFloat64, input.shape} : input,
        call.outputs[0].view.shape);
  }
  for (std::vector<double>& operand : operands) operand.resize(result.size());
  std::transform(operands[0].begin(), operands[0].end(), operands[1].begin(), result.begin(),
                 call.op.formula);
}

bool can_rerun(const OpCall& call, size_t output) {
  int64_t elements = call.outputs[output].elements();
  for (const Operand& input : call.inputs) {
    if ((input.lost && !input.unread) || info(input.view.dtype).kind == DTypeKind::kComplex) return false;
    elements += input.elements();
  }
  return (call.rerun || has_formula(call)) && elements <= kMaxRerunElements &&
         info(call.outputs[output].view.dtype).kind != DTypeKind::kComplex;
}

std::vector<double> stand_in_values(const Operand& input, const StandIn& stand_in) {
  if (input.unread) return std::vector<double>(static_cast<size_t>(input.elements()));
  std::vector<double> values = values_of(input.view, input.view.shape);
  if (const Taint* taint = input.storage->taint.get()) {
    walk(input.view, input.view.shape, [&](size_t position, int64_t offset) {
      const ValueClass kind = class_of(values[position]);
      if (kind == kFinite) return true;
      if (const OriginPtr& origin = taint->origin_at(input, offset, kind)) {
        values[position] = stand_in(input, offset, *origin);
      }
      return true;
    });
  }
  return values;
}

}  // namespace

std::vector<double> rerun_with(const OpCall& call, size_t output, const StandIn& stand_in) {
  if (!can_rerun(call, output)) return {};
  std::vector<std::vector<double>> values;
  std::vector<double*> pointers;
  for (const Operand& input : call.inputs) {
    const bool replaced = input.storage != nullptr && is_inexact(input.view.dtype);
    pointers.push_back(replaced ? values.emplace_back(stand_in_values(input, stand_in)).data() : nullptr);
  }
  std::vector<double> result(static_cast<size_t>(call.outputs[output].elements()));
  if (!call.rerun) {
    rerun_by_formula(call, pointers, result);
  } else if (!call.rerun(pointers, output, result)) {
    result.clear();
  }
  return result;
}

std::vector<double> true_output(const OpCall& call, size_t output) {
  return rerun_with(call, output, [](const Operand& input, int64_t offset, const Origin& origin) {
    const double value = value_of(origin.value_class);
    if (!origin.is_overflowed_infinity()) return value;
    const auto& known = input.storage->taint->true_values;
    const auto found = known.find(input.offset + offset);
    return found != known.end() ? found->second : std::copysign(info(input.view.dtype).largest, value);
  });
}

std::unordered_map<int64_t, double> true_values_of(const OpCall& call, size_t output, const Labels& labels) {
  // A -inf is nearly always a mask that left the range, and a divisor is nearly always positive.
  const auto wanted = [](const OriginPtr& origin) {
    return origin && origin->is_overflowed_infinity() && origin->value_class == kPosInf;
  };
  const Operand& result = call.outputs[output];
  if (!wanted(labels.by_class[kPosInf]) && std::none_of(labels.palette.begin(), labels.palette.end(), wanted))
    return {};
  if (result.health.pos_inf > kMaxTrueValues) return {};
  const std::vector<double> wide = true_output(call, output);
  std::unordered_map<int64_t, double> true_values;
  if (wide.empty()) return true_values;
  walk(result.view, result.view.shape, [&](size_t position, int64_t offset) {
    if (class_of(load_at(result.view, offset)) == kPosInf)
      true_values[result.offset + offset] = wide[position];
    return true;
  });
  return true_values;
}

}  // namespace whynan
