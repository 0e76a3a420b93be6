#include "whynan/lineage/harm.h"

#include <algorithm>
#include <utility>

#include "whynan/lineage/estimates.h"
#include "whynan/lineage/operand_values.h"
#include "whynan/lineage/true_values.h"

namespace whynan {
namespace {

using namespace op_flag;

// How many ops may lie between a test for NaN and the exception that it raises.
constexpr uint64_t kOpsFromTestToCrash = 16;

uint32_t bit_of(SinkKind kind) { return 1U << static_cast<uint32_t>(kind); }

bool is_index(const Operand& operand) {
  const DTypeKind kind = info(operand.view.dtype).kind;
  return kind == DTypeKind::kSigned || kind == DTypeKind::kUnsigned;
}

// x != x and |x| == inf are how runtimes spell their tests.
bool is_test(const OpCall& call) {
  if (call.op.is(kTests)) return true;
  if (!call.op.is(kCompares) || call.inputs.size() != 2) return false;
  const Operand& other = call.inputs[1];
  return other.storage != nullptr
             ? other.storage == call.inputs[0].storage && other.offset == call.inputs[0].offset
             : std::isinf(load_at(other.view, 0));
}

bool is_computed(const Origin& origin) { return !origin.is_deliberate_infinity() && !origin.is_marker(); }

// A deliberate infinity is never the culprit, so the op that carried it into the loss is.
OriginPtr blame_carrier(const Origin& mask, const Operand& loss, const Moment& now, Ledger& ledger) {
  const auto flip = std::find_if(mask.path.begin(), mask.path.end(),
                                 [&](const Hop& hop) { return hop.value != mask.birth->record.value; });
  Moment moment = now;
  if (!mask.path.empty()) moment.site = (flip != mask.path.end() ? *flip : mask.path.back()).site;
  // What a density writes outside its support is its result, so the call is to blame.
  if (ledger.hints(mask.birth->record.site).in_density) {
    moment.site = mask.birth->record.site;
    // A lone constant is written by the op that takes it.
    const bool is_constant = element_count(mask.birth->record.shape) == 1 && !mask.path.empty();
    if (is_constant && ledger.hints(mask.path.front().site).in_density) moment.site = mask.path.front().site;
  }
  return ledger.give_birth({.record = {.kind = BirthKind::kPole,
                                       .value = value_of(mask.value_class),
                                       .dtype = loss.view.dtype,
                                       .count = 1,
                                       .inferred = true,
                                       .masks = {mask.birth->record.site}}},
                           moment);
}

}  // namespace

bool Harm::may_be_kept(const Origin& origin) {
  if (origin.is_deliberate_infinity()) return true;
  // log(0), or a large negative number in a narrow type: a mask in all but spelling.
  if (origin.value_class == kNegInf && origin.birth->record.value < 0 && origin.phase != Phase::kOptimizer &&
      !origin.through_derivative && !origin.spread) {
    return true;
  }
  return origin.is_marker() && !(origin.birth->loaded && origin.value_class == kNan);
}

void Harm::report(const Origin& origin, const Moment& now, Sink sink) {
  LiveBirth& birth = *origin.birth;
  const uint32_t bit = bit_of(sink.kind);
  if (birth.silenced) return;
  if (sink.kind == SinkKind::kWeight && origin.value_class == kNan) weights_are_ruined_ = true;
  // An escape is judged by what escapes, so an infinite one does not speak for a later NaN.
  if ((birth.reported_sinks & bit) != 0) return;
  if (sink.kind != SinkKind::kEscape || origin.value_class == kNan) birth.reported_sinks |= bit;
  ledger_.add_sink(birth.record, sink_for(origin, now, std::move(sink)));
}

void Harm::inspect_arrival(const Operand& tensor, OriginPtr origin, const Moment& now, Sink sink) {
  sink.elements = tensor.elements();
  sink.differentiable = tensor.differentiable;
  switch (sink.kind) {
    case SinkKind::kLoss:
      if (origin->is_deliberate_infinity()) {
        if (tensor.elements() > 1) return;  // not a loss, but a tensor whose gradient is given
        origin = blame_carrier(*origin, tensor, now, ledger_);
      }
      break;
    case SinkKind::kEscape:
      if (!is_computed(*origin)) return;
      break;
    case SinkKind::kHandoff:
      if (origin->is_deliberate_infinity()) return;
      break;
    default:
      if (may_be_kept(*origin)) return;
  }
  report(*origin, now, std::move(sink));
}

void Harm::inspect_decision(const OpCall& call) {
  const auto indices = std::find_if(call.outputs.begin(), call.outputs.end(), is_index);
  // max(x) gives only a value, which keeps its origin.
  if (call.op.is(kMoves | kCasts) && indices == call.outputs.end()) return;
  if (call.moment.phase == Phase::kBackward) return;
  // The sign of NaN is 0 in one runtime, and in another NaN, which keeps its origin.
  if (call.op.is(kElementwise) && call.outputs[0].health.has_nan) return;
  for (const Source& source : call.sources) {
    const Origin& origin = *source.origin;
    const bool ties =
        origin.is_overflowed_infinity() && origin.value_class == kPosInf && !call.op.is(kElementwise);
    if (origin.value_class != kNan && !(ties && call.inputs[source.operand].elements() > 1)) continue;
    if (call.op.is(kSortsNanLast) && origin.is_marker()) continue;
    if (call.op.is(kMoves)) {
      indices->storage->decided_by = source.origin;
      indices->storage->decided_at = call.moment.site;
      return;
    }
    report(origin, call.moment,
           {.kind = SinkKind::kDecision, .elements = call.inputs[source.operand].elements()});
  }
}

void Harm::inspect_indices(const Operand& tensor, Moment now) {
  const OriginPtr decider = std::exchange(tensor.storage->decided_by, nullptr);
  if (!decider || now.phase == Phase::kBackward) return;
  now.site = tensor.storage->decided_at;
  report(*decider, now, {.kind = SinkKind::kDecision, .elements = tensor.elements()});
}

void Harm::inspect_test(const OpCall& call) {
  for (const Source& source : call.sources) {
    if (source.origin->is_deliberate_infinity()) continue;
    source.origin->birth->tested = true;
    last_tested_ = source.origin;
    last_test_ = call.moment;
    const Operand& input = call.inputs[source.operand];
    if ((source.origin->birth->reported_sinks & bit_of(SinkKind::kLoss)) != 0 ||
        (input.elements() == 1 && (input.differentiable || source.origin->through_derivative))) {
      report(*source.origin, call.moment,
             {.kind = SinkKind::kTest, .elements = 1, .differentiable = input.differentiable});
    }
  }
}

void Harm::inspect_erasure(const OpCall& call) {
  for (const Source& source : call.sources) {
    const Operand& input = call.inputs[source.operand];
    if (input.elements() < 2 || input.lost || !is_computed(*source.origin)) continue;
    // A select erases on purpose only what the program has asked for with isnan.
    if (!call.op.is(kReplaces) && !source.origin->birth->tested) continue;
    if (const Health health = summary_of(input); health.knows(Health::kSignCounts) && health.finite() == 0) {
      report(*source.origin, call.moment, {.kind = SinkKind::kErased, .elements = input.elements()});
    }
  }
}

void Harm::inspect_overflow(const OpCall& call, const Source& source) {
  const Operand& result = call.outputs[0];
  const DTypeInfo& type = info(result.view.dtype);
  if (call.op.is(kClamps | kReplaces)) {
    // A bound at the type's limit stands in for the value that did not fit; a smaller one is meant.
    if (source.origin->value_class == kPosInf && !result.health.has_pos_inf &&
        result.health.largest > type.largest / 2) {
      report(*source.origin, call.moment, {.kind = SinkKind::kSaturated, .elements = result.elements()});
    }
    return;
  }
  if (!call.op.is(kDivides) || source.operand != static_cast<size_t>(call.op.divisor)) return;
  // The tail of an exponential is meant to vanish, as in x / (1 + exp(-x)).
  const LiveBirth& birth = *source.origin->birth;
  double least = birth.exponential ? type.epsilon : type.smallest_normal;
  // The inverse of a norm is only a factor: what is lost is its product with the values in that norm.
  if (result.elements() == call.inputs[source.operand].elements() && birth.scaled_size > 1)
    least /= birth.scaled_size;
  if (result.is_remote()) {
    if (estimate_lost_quotient(call, source) >= least)
      report(*source.origin, call.moment,
             {.kind = SinkKind::kWrongZero, .elements = result.elements(), .inferred = true});
    return;
  }
  const std::vector<double> wide = true_output(call, 0);
  if (wide.empty()) return;
  const Operand& divisor = call.inputs[source.operand];
  const std::vector<double> actual = values_of(result.view, result.view.shape);
  walk(divisor.view, result.view.shape, [&](size_t position, int64_t offset) {
    if (actual[position] != 0 || !(std::abs(wide[position]) >= least)) return true;
    const ValueClass kind = class_of(load_at(divisor.view, offset));
    if (kind == kFinite || divisor.storage->taint->origin_at(divisor, offset, kind) != source.origin)
      return true;
    report(*source.origin, call.moment,
           {.kind = SinkKind::kWrongZero, .elements = result.elements(), .true_value = wide[position]});
    return false;
  });
}

void Harm::inspect(const OpCall& call) {
  if (call.op.is(kEscapes)) {
    for (const Source& source : call.sources) {
      inspect_arrival(call.inputs[source.operand], source.origin, call.moment, {.kind = SinkKind::kEscape});
    }
  }
  if (call.outputs.empty()) return;
  if (call.op.is(kDecides | kCasts)) inspect_decision(call);
  if (is_test(call) || (call.op.is(kCompares) && ledger_.hints(call.moment.site).validates))
    inspect_test(call);
  if (weights_are_ruined_ || !is_inexact(call.outputs[0].view.dtype)) return;
  if (call.op.is(kReplaces | kSelects) && !call.outputs[0].health.has_non_finite()) inspect_erasure(call);
  for (const Source& source : call.sources) {
    if (source.origin->is_overflowed_infinity() && call.op.is(kElementwise)) inspect_overflow(call, source);
  }
}

void Harm::inspect_failure(const OpCall& call) {
  for (const Source& source : call.sources) {
    if (source.origin->is_deliberate_infinity()) continue;
    last_tested_ = source.origin;
    last_test_ = call.moment;
    report(*source.origin, call.moment,
           {.kind = call.op.is(kDecides) ? SinkKind::kDecision : SinkKind::kException,
            .elements = call.inputs[source.operand].elements()});
  }
}

void Harm::inspect_crash(const Moment& now) {
  if (!last_tested_ || now.sequence - last_test_.sequence > kOpsFromTestToCrash) return;
  Moment moment = now;
  moment.site = last_test_.site;
  report(*last_tested_, moment, {.kind = SinkKind::kCrash});
}

}  // namespace whynan
