#include "whynan/ops/probe_planner.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "whynan/base/thresholds.h"
#include "whynan/base/words.h"

namespace whynan {
namespace {

using namespace op_flag;

bool is_narrow(DType dtype) { return info(dtype).largest < threshold::kNarrowLimit; }
bool needs_overflow(Hazard hazard) { return hazard == Hazard::kWrongZero || hazard == Hazard::kSaturation; }

// Its result has the values of its first operand.
bool only_rearranges(std::string_view op) {
  return is_one_of(op, {"broadcast_to", "clone", "expand_dims", "identity", "reshape", "squeeze",
                        "stop_gradient", "transpose"});
}

}  // namespace

Hazard hazard_of(const OpTraits& op, DType result) {
  const bool gives_floats = is_inexact(result);
  if (op.is(kEscapes)) return Hazard::kEscape;
  if (op.is_opaque) return Hazard::kDecision;
  if (op.is(kTests | kReplaces)) return Hazard::kTest;
  if (op.is(kCompares)) return Hazard::kComparison;
  // max(x) gives only a value, in which a NaN shows.
  if (op.is(kDecides)) return op.is(kMoves) && gives_floats ? Hazard::kNone : Hazard::kDecision;
  if (op.is(kCasts)) return gives_floats || result == DType::kBool ? Hazard::kNone : Hazard::kDecision;
  if (!gives_floats && result != DType::kUnknown) return Hazard::kNone;
  if (op.is(kClamps)) return Hazard::kSaturation;
  return op.is(kDivides) ? Hazard::kWrongZero : Hazard::kNone;
}

size_t ProbePlanner::add_value(Value value) {
  values_.push_back({value});
  return values_.size() - 1;
}

size_t ProbePlanner::add_op(std::string neutral_name, OpTraits traits, std::vector<size_t> operands,
                            std::vector<size_t> results) {
  for (const size_t operand : operands) values_.at(operand).readers.push_back(ops_.size());
  for (const size_t result : results) values_.at(result).producer = ops_.size();
  ops_.push_back({std::move(neutral_name), traits, std::move(operands), std::move(results)});
  return ops_.size() - 1;
}

std::optional<double> ProbePlanner::constant_in(size_t value) const {
  while (!values_[value].constant && values_[value].producer) {
    const GraphOp& op = ops_[*values_[value].producer];
    const bool fills = is_one_of(op.name, {"full", "full_like", "new_full"});
    if (op.operands.empty() || !(fills || op.traits.is(kCasts) || only_rearranges(op.name))) break;
    value = fills ? op.operands.back() : op.operands[0];
  }
  return values_[value].constant;
}

bool ProbePlanner::may_saturate(const GraphOp& op) const {
  if (op.results.empty() || is_one_of(op.name, {"maximum", "fmax", "clamp_min"})) return false;
  const DType dtype = values_[op.results[0]].dtype;
  size_t unknowns = 0;
  for (const size_t operand : op.operands) {
    const std::optional<double> bound = constant_in(operand);
    if (!bound) ++unknowns;
    if (bound && std::isfinite(*bound) && *bound > info(dtype).largest * threshold::kSaturatingBound)
      return true;
  }
  // A bound that is computed is hardly ever as large as float32's limit.
  return unknowns > 1 && is_narrow(dtype);
}

Hazard ProbePlanner::hazard_in(const GraphOp& op) const {
  const Hazard hazard =
      hazard_of(op.traits, op.results.size() == 1 ? values_[op.results[0]].dtype : DType::kUnknown);
  const double second = op.operands.size() > 1 ? constant_in(op.operands[1]).value_or(NAN) : NAN;
  switch (hazard) {
    case Hazard::kComparison:
      // x != x and |x| == inf are how runtimes spell their tests.
      if (op.operands.size() == 2 && is_one_of(op.name, {"eq", "ne"}) &&
          (op.operands[0] == op.operands[1] || std::isinf(second)))
        return Hazard::kTest;
      return !op.results.empty() && outcome_leaves(op.results[0]) ? hazard : Hazard::kNone;
    case Hazard::kWrongZero:
      return op.name == "pow" && second >= 0 ? Hazard::kNone : hazard;
    case Hazard::kSaturation:
      return may_saturate(op) ? hazard : Hazard::kNone;
    default:
      return hazard;
  }
}

// The one operand that has to be infinite for the result to be, short of values at the very limit of a wide
// type.
std::optional<size_t> ProbePlanner::passed_operand(const GraphOp& op) const {
  if (op.operands.empty()) return std::nullopt;
  const Value& first = values_[op.operands[0]];
  const DType result = values_[op.results[0]].dtype;
  if (only_rearranges(op.name) || is_one_of(op.name, {"abs", "neg", "sqrt"})) return op.operands[0];
  if (op.traits.is(kCasts)) {
    const bool fits = !is_narrow(result) && info(first.dtype).part != DType::kFloat64;
    return fits ? std::optional(op.operands[0]) : std::nullopt;
  }
  if (op.operands.size() != 2) return std::nullopt;
  // A mean, or Adam's correction.
  if (op.name == "div" && !is_narrow(result) && !first.is_scalar && values_[op.operands[1]].is_scalar)
    return op.operands[0];
  if (op.name != "maximum" && (is_narrow(result) || !is_one_of(op.name, {"add", "sub"}))) return std::nullopt;
  for (const size_t side : {0, 1}) {
    if (std::isfinite(constant_in(op.operands[side]).value_or(NAN))) return op.operands[1 - side];
  }
  return std::nullopt;
}

// Empty if the value cannot hold an overflow that is still to be judged.
std::optional<size_t> ProbePlanner::source_of_overflow(size_t value) const {
  while (is_inexact(values_[value].dtype) && !values_[value].is_checked && !values_[value].constant) {
    if (!values_[value].producer) return value;
    const GraphOp& op = ops_[*values_[value].producer];
    if (is_one_of(op.name, {"cos", "erf", "iota", "sigmoid", "sin", "softmax", "tanh"})) break;
    const std::optional<size_t> operand = passed_operand(op);
    if (!operand) return value;
    value = *operand;
  }
  return std::nullopt;
}

std::vector<ProbePlanner::Probe> ProbePlanner::probes_of(size_t op) const {
  const GraphOp& asked = ops_.at(op);
  const auto may_be_bad = [&](size_t value) {
    return is_inexact(values_[value].dtype) && !constant_in(value);
  };
  if (std::ranges::none_of(asked.operands, may_be_bad)) return {};
  const Hazard hazard = hazard_in(asked);
  std::vector<Probe> probes;
  for (size_t operand = 0; hazard != Hazard::kNone && operand < asked.operands.size(); ++operand) {
    const size_t value = asked.operands[operand];
    if (!may_be_bad(value) ||
        (hazard == Hazard::kWrongZero && static_cast<int>(operand) != asked.traits.divisor))
      continue;
    if (const std::optional<size_t> source = needs_overflow(hazard) ? source_of_overflow(value) : value)
      probes.push_back({operand, *source, hazard});
  }
  return probes;
}

bool ProbePlanner::outcome_leaves(size_t value) const {
  std::set<size_t> outcomes{value};
  const auto is_picked_from = [&](size_t operand) {
    const Value& other = values_[operand];
    return is_inexact(other.dtype) && !other.is_scalar && !outcomes.contains(operand) &&
           !constant_in(operand);
  };
  for (std::vector<size_t> waiting{value}; !waiting.empty();) {
    const GraphValue& outcome = values_.at(waiting.back());
    waiting.pop_back();
    if (outcome.is_result) return true;
    for (const size_t reader : outcome.readers) {
      const GraphOp& op = ops_[reader];
      if (op.traits.is(kEscapes)) return true;
      // Numbers that it is compared with are labels.
      if (!op.traits.is(kCompares) && std::ranges::any_of(op.operands, is_picked_from)) continue;
      for (const size_t result : op.results) {
        if (outcomes.insert(result).second) waiting.push_back(result);
      }
    }
  }
  return false;
}

Risk ProbePlanner::risk() const {
  Risk risk = Risk::kNone;
  for (size_t op = 0; op < ops_.size(); ++op) {
    for (const Probe& probe : probes_of(op)) {
      if (!needs_overflow(probe.hazard) || is_narrow(values_[probe.value].dtype)) return Risk::kCommon;
      risk = Risk::kRare;
    }
  }
  return risk;
}

}  // namespace whynan
