#include "whynan/lineage/sink_finder.h"

#include <algorithm>
#include <utility>

#include "whynan/base/thresholds.h"
#include "whynan/health/masks.h"
#include "whynan/health/scan.h"
#include "whynan/lineage/birth.h"
#include "whynan/lineage/estimates.h"
#include "whynan/lineage/intent.h"
#include "whynan/lineage/operand_values.h"
#include "whynan/lineage/true_values.h"

namespace whynan {
namespace {

using namespace op_flag;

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

// 0 where they were not counted.
int64_t count_non_finite(const Operand& tensor) {
  const Health health = summary_of(tensor);
  return health.knows(Health::kNonFiniteCounts) ? health.nan + health.pos_inf + health.neg_inf : 0;
}

// Zeros and -inf alone, as -1e9 and 0 give in float16. To save or show it is to keep it, as a buffer does.
bool is_overflowed_mask(const Origin& origin, const Operand& tensor) {
  if (!origin.is_overflowed_infinity() || intent_of(origin) != Intent::kComputedMask) return false;
  return is_additive_mask(summary_of(tensor));
}

bool differs_from_true_result(const OpCall& call) {
  const Operand& result = call.outputs[0];
  if (!result.is_readable() || result.health.has_non_finite()) return false;
  const std::vector<double> wide = true_output(call, 0);
  return !wide.empty() &&
         !std::ranges::equal(wide, values_of(result.view, result.view.shape), [](double a, double b) {
           return !(std::abs(a - b) > threshold::kWrongBound * std::max(std::abs(a), std::abs(b)) +
                                          info(DType::kFloat16).smallest_normal);
         });
}

// The position of a row of the last axis that is wholly -inf.
std::optional<size_t> empty_row_of(const Operand& scores) {
  const Health health = summary_of(scores);
  const int64_t length = scores.view.shape.back();
  if (!health.knows(Health::kNonFiniteCounts) || health.neg_inf < length) return std::nullopt;
  if (health.neg_inf == scores.elements()) return 0;
  if (!scores.is_readable()) return std::nullopt;
  const std::vector<ValueClass> classes = classes_of(scores.view, scores.view.shape);
  for (auto row = classes.begin(); row != classes.end(); row += length) {
    if (std::count(row, row + length, kNegInf) == length) return row - classes.begin();
  }
  return std::nullopt;
}

}  // namespace

void SinkFinder::report(const Origin& origin, const Moment& now, Sink sink, std::optional<Intent> intent) {
  sink.intent = intent.value_or(intent_of(origin));
  if (sink.kind == SinkKind::kWeight && origin.value_class == kNan && !is_expected(sink))
    weights_are_ruined_ = true;
  // A birth enters each kind of sink once. But a marker that was kept must not speak for the same value once
  // it has been computed with.
  LiveBirth& birth = *origin.birth;
  uint32_t& entered = is_expected(sink) ? birth.expected_sinks : birth.reported_sinks;
  if ((entered & bit_of(sink.kind)) != 0) return;
  // An escape is judged by what escapes, so an infinite one does not speak for a later NaN.
  if (sink.kind != SinkKind::kEscape || origin.value_class == kNan) entered |= bit_of(sink.kind);
  ledger_.add_sink(birth.record, sink_for(origin, now, std::move(sink)));
}

void SinkFinder::inspect_arrival(const Operand& tensor, OriginPtr origin, const Moment& now, Sink sink) {
  sink.elements = tensor.elements();
  sink.differentiable = tensor.differentiable;
  // With more elements it is no loss, but a tensor whose gradient is given.
  if (sink.kind == SinkKind::kLoss && origin->is_deliberate_infinity() && tensor.elements() == 1)
    origin = blame_carrier(*origin, tensor, now, ledger_);
  if (sink.kind == SinkKind::kEscape && is_overflowed_mask(*origin, tensor)) sink.kind = SinkKind::kBuffer;
  const Birth& birth = origin->birth->record;
  const bool was_all_nan = origin->value_class == kNan && birth.count == element_count(birth.shape);
  if (sink.kind == SinkKind::kEscape && (was_all_nan || !is_expected(intent_of(*origin), sink.kind)))
    sink.bad_elements = count_non_finite(tensor);
  report(*origin, now, std::move(sink));
}

std::shared_ptr<const Comparison> SinkFinder::follow_comparison(const OpCall& call) {
  const auto has_outcome = [](const Operand& input) {
    return input.storage != nullptr && !input.unread && input.storage->compared;
  };
  const auto outcome = std::find_if(call.inputs.begin(), call.inputs.end(), has_outcome);
  if (outcome == call.inputs.end()) {
    if (!call.op.is(kCompares) || call.moment.phase == Phase::kBackward || is_test(call)) return nullptr;
    for (const Source& source : call.sources) {
      if (source.origin->value_class != kNan || !is_computed(*source.origin)) continue;
      const Operand& input = call.inputs[source.operand];
      has_met_comparison_ = true;
      return std::make_shared<Comparison>(
          Comparison{source.origin, call.moment.site, input.elements(), count_non_finite(input)});
    }
    return nullptr;
  }
  const std::shared_ptr<const Comparison> comparison = outcome->storage->compared;
  if (call.op.is(kEndsLoop)) {
    report(*comparison->origin, call.moment, {.kind = SinkKind::kCompared, .elements = comparison->elements});
  } else if (call.op.is(kEscapes)) {
    inspect_outcome(*outcome, call.moment);
  } else if (call.op.is_opaque) {
    note_unseen_use(*comparison->origin, call.moment);
  }
  // Where it meets other numbers it picks among them, unless they are labels to compare it with.
  const bool picks = !call.op.is(kCompares) && std::ranges::any_of(call.inputs, [&](const Operand& input) {
    return input.storage != nullptr && input.has_values() && !has_outcome(input) &&
           (input.elements() > 1 || input.storage->taint);
  });
  if (!picks) return call.moment.phase != Phase::kBackward ? comparison : nullptr;
  report(*comparison->origin, call.moment, {.kind = SinkKind::kFiltered, .elements = comparison->elements});
  return nullptr;
}

void SinkFinder::inspect_outcome(const Operand& tensor, const Moment& now) {
  const Comparison* comparison = tensor.storage->compared.get();
  if (comparison == nullptr) return;
  Moment moment = now;
  moment.site = comparison->site;
  LiveBirth& birth = *comparison->origin->birth;
  const bool recurs = comparison->elements == 1 && comparison->origin->spread &&
                      ++birth.failed_conditions == threshold::kRecurringFailures;
  if (recurs) birth.reported_sinks &= ~bit_of(SinkKind::kCompared);
  report(*comparison->origin, moment,
         {.kind = SinkKind::kCompared,
          .elements = comparison->elements,
          .bad_elements = comparison->nans,
          .recurs = recurs});
}

// Each -inf may be meant, but together they leave nothing to choose.
void SinkFinder::inspect_empty_row(const OpCall& call) {
  const Operand& scores = call.inputs[0];
  const auto is_mask = [](const Source& source) { return source.origin->value_class == kNegInf; };
  if (call.sources.empty() || !std::ranges::all_of(call.sources, is_mask) || scores.view.shape.empty() ||
      scores.view.shape.back() < 2 ||
      call.outputs[0].elements() * scores.view.shape.back() != scores.elements())
    return;
  const std::optional<size_t> row = empty_row_of(scores);
  if (!row) return;
  Birth birth = describe_birth(scores, summary_of(scores), kNegInf, *row);
  birth.kind = BirthKind::kDomain;
  for (const Source& source : call.sources) {
    birth.masks.push_back(source.origin->birth->record.site);
    birth.masks.insert(birth.masks.end(), source.origin->other_masks.begin(),
                       source.origin->other_masks.end());
  }
  report(*ledger_.give_birth({std::move(birth)}, call.moment), call.moment,
         {.kind = SinkKind::kDecision, .elements = scores.elements()});
}

void SinkFinder::inspect_decision(const OpCall& call) {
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

void SinkFinder::inspect_indices(const Operand& tensor, Moment now) {
  const OriginPtr decider = std::exchange(tensor.storage->decided_by, nullptr);
  if (!decider || now.phase == Phase::kBackward) return;
  now.site = tensor.storage->decided_at;
  report(*decider, now, {.kind = SinkKind::kDecision, .elements = tensor.elements()});
}

void SinkFinder::inspect_test(const OpCall& call) {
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

void SinkFinder::inspect_erasure(const OpCall& call) {
  for (const Source& source : call.sources) {
    const Operand& input = call.inputs[source.operand];
    if (input.elements() < 2 || input.lost || !is_computed(*source.origin)) continue;
    // A select erases on purpose only what the program has asked for with isnan.
    if (!call.op.is(kReplaces) && !source.origin->birth->tested) continue;
    // Filling a few gaps is routine, and not worth a record each time.
    if (const int64_t erased = count_non_finite(input); 2 * erased > input.elements()) {
      report(*source.origin, call.moment,
             {.kind = SinkKind::kErased, .elements = input.elements(), .bad_elements = erased});
    }
  }
}

void SinkFinder::inspect_overflow(const OpCall& call, const Source& source) {
  const Operand& result = call.outputs[0];
  const DTypeInfo& type = info(result.view.dtype);
  if (call.op.is(kClamps | kReplaces)) {
    // A bound at the type's limit stands in for the value that did not fit. A smaller one is meant, unless
    // the true value lies inside it.
    const bool is_at_limit = source.origin->value_class == kPosInf && !result.health.has_pos_inf &&
                             result.health.largest > type.largest * threshold::kSaturatingBound;
    if (is_at_limit || (call.op.is(kClamps) && differs_from_true_result(call))) {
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
  if (!result.is_readable()) {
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

void SinkFinder::inspect(const OpCall& call) {
  if (call.op.is(kEscapes)) {
    for (const Source& source : call.sources) {
      inspect_arrival(call.inputs[source.operand], source.origin, call.moment, {.kind = SinkKind::kEscape});
    }
  }
  if (call.op.is_opaque) inspect_unknown_code(call);
  if (call.outputs.empty()) return;
  if (call.op.is(kDecides | kCasts)) inspect_decision(call);
  if (call.op.is(kPicksLargest)) inspect_empty_row(call);
  if (is_test(call) || (call.op.is(kCompares) && ledger_.hints(call.moment.site).validates))
    inspect_test(call);
  if (weights_are_ruined_ || !is_inexact(call.outputs[0].view.dtype)) return;
  if (call.op.is(kReplaces | kSelects) && !call.outputs[0].health.has_non_finite()) inspect_erasure(call);
  for (const Source& source : call.sources) {
    if (source.origin->is_overflowed_infinity() && call.op.is(kElementwise)) inspect_overflow(call, source);
  }
}

void SinkFinder::inspect_norm(const OpCall& call) {
  const Operand& inverse = call.outputs.back();
  if (call.outputs.size() < 2 || !inverse.has_values()) return;
  const int64_t zeros = summary_of(inverse).zero;
  if (zeros == 0) return;
  const Operand& input = call.inputs[0];
  const Birth birth{.kind = BirthKind::kOverflow,
                    .value = value_of(kPosInf),
                    .dtype = inverse.view.dtype,
                    .shape = Shape(inverse.view.shape.begin(), inverse.view.shape.end()),
                    .count = zeros,
                    .operands = {{.dtype = input.view.dtype, .health = summary_of(input)}}};
  report(*ledger_.give_birth({.record = birth}, call.moment), call.moment,
         {.kind = SinkKind::kWrongZero, .elements = call.outputs[0].elements()});
}

void SinkFinder::note_unseen_use(const Origin& origin, const Moment& now) {
  if (intent_of(origin) == Intent::kComputed && origin.kind() != BirthKind::kUninitialised)
    report(origin, now, {.kind = SinkKind::kUnknown});
}

void SinkFinder::note_unseen_uses(const Storage& storage, const Moment& now) {
  for (const ValueClass kind : kBadClasses) {
    if (storage.taint && storage.taint->origin_of(kind))
      note_unseen_use(*storage.taint->origin_of(kind), now);
  }
}

// A value that only comes out again among the floats is followed from there.
void SinkFinder::inspect_unknown_code(const OpCall& call) {
  const bool is_foreign_call = std::ranges::any_of(call.inputs, &Operand::read_earlier);
  const bool passes_on =
      std::ranges::any_of(call.outputs,
                          [](const Operand& output) { return output.health.has_non_finite(); }) &&
      std::ranges::all_of(call.outputs, &Operand::has_values);
  for (const Source& source : call.sources) {
    // A foreign call's other inputs are only places that a value may have come from.
    if (is_foreign_call ? call.inputs[source.operand].read_earlier : !passes_on)
      note_unseen_use(*source.origin, call.moment);
  }
}

void SinkFinder::inspect_failure(const OpCall& call, bool checks_values) {
  for (const Source& source : call.sources) {
    if (!checks_values) {
      note_unseen_use(*source.origin, call.moment);
      continue;
    }
    if (source.origin->is_deliberate_infinity()) continue;
    last_tested_ = source.origin;
    last_test_ = call.moment;
    report(*source.origin, call.moment,
           {.kind = call.op.is(kDecides) ? SinkKind::kDecision : SinkKind::kException,
            .elements = call.inputs[source.operand].elements()});
  }
}

void SinkFinder::note_refusal(const OpCall& call) {
  const Operand& input = call.inputs[0];
  Moment moment = call.moment;
  // An op that only raises the error is given the codes that the factorisation wrote.
  if (!input.has_values() && input.storage != nullptr) moment.site = input.storage->producer;
  last_tested_ = ledger_.give_birth(
      {.record = {.kind = BirthKind::kRefused, .value = value_of(kNan), .detail = BirthDetail::kFlag}},
      moment);
  last_test_ = moment;
}

void SinkFinder::inspect_crash(const Moment& now) {
  if (!last_tested_ || now.sequence - last_test_.sequence > threshold::kOpsFromTestToCrash) return;
  Moment moment = now;
  moment.site = last_test_.site;
  report(*last_tested_, moment, {.kind = SinkKind::kCrash});
}

}  // namespace whynan
