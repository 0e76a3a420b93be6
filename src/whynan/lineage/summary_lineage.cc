#include "whynan/lineage/summary_lineage.h"

#include <algorithm>

#include "whynan/base/thresholds.h"
#include "whynan/health/scan.h"
#include "whynan/lineage/birth.h"
#include "whynan/lineage/elements.h"
#include "whynan/lineage/intent.h"

namespace whynan {
namespace {

using namespace op_flag;

constexpr uint32_t kSingular = kHasPoles | kDivides | kExponential;

const SummarisedValue* divisor_of(const SummarisedOp& op) {
  const auto index = static_cast<size_t>(op.traits.divisor);
  return index < op.inputs.size() ? op.inputs[index].value : nullptr;
}

std::optional<bool> holds_zero(const SummarisedValue* value) {
  const Health health = value != nullptr ? value->summary() : Health{};
  if (!health.knows(Health::kSignCounts)) return std::nullopt;
  return health.zero > 0;
}

// Whether the op is a likelier source of the value than an input that nobody looked at.
bool readily_makes(const SummarisedOp& op, const SummarisedValue& output, ValueClass kind) {
  if (op.traits.is(kDivides) && op.traits.divisor > 0) return holds_zero(divisor_of(op)).value_or(true);
  if (op.traits.is(kSingular)) return kind != kNan || !op.traits.is(kExponential);
  const bool is_narrow =
      output.dtype != DType::kUnknown && info(output.dtype).largest < threshold::kNarrowLimit;
  return kind != kNan && !op.traits.is(kMoves) && (is_narrow || op.traits.is(kCasts));
}

// Whether no input, finite or not, could have given the value but by the op's own doing.
bool surely_makes(const SummarisedOp& op, const SummarisedValue& output, ValueClass kind) {
  if (output.flagged) return false;
  if (op.traits.is(kDivides)) return op.traits.divisor > 0 && holds_zero(divisor_of(op)).value_or(false);
  return op.traits.is(kHasPoles) && kind == kNegInf;
}

bool can_give(const OpTraits& op, const Origin& origin, ValueClass kind) {
  const ValueClass from = origin.value_class;
  if (op.is(kMoves) || from == kNan) return from == kind;
  return !is_blameless(op, origin) || (kind != kNan && !op.is(kLoss));
}

// For a record that does not tell NaN from infinity. A mask stays one for as long as it is only moved or
// added.
ValueClass guess_class(const SummarisedOp& op, const SiteHints& hints) {
  if (op.is_constant) return hints.names_nan ? kNan : kNegInf;
  Origins origins;
  for (const Inflow& input : op.inputs) absorb(origins, input.origins);
  for (const Inflow& input : op.inputs) absorb(origins, any(origins) ? Origins{} : input.possible);
  if (origins[kNan] || !any(origins)) return kNan;
  return op.traits.is(kMoves | kCasts | kKeepsMasks) ? (origins[kNegInf] ? kNegInf : kPosInf) : kNan;
}

std::optional<double> element_of(const SummarisedValue& value, const Health& health, const Birth& birth,
                                 size_t position) {
  if (!value.elements.empty() && birth.detail == BirthDetail::kElement &&
      broadcasts_to(*value.shape, birth.shape)) {
    return value_at({value.elements.data(), value.dtype, *value.shape}, birth.shape, position);
  }
  if (value.is_bad()) return std::nullopt;
  if (health.knows(Health::kRange) && health.min == health.max) return health.min;
  return std::nullopt;
}

Birth describe(const SummarisedOp& op, const SummarisedValue& output, ValueClass kind) {
  Birth birth{.value = value_of(kind), .dtype = output.dtype};
  size_t position = 0;
  if (op.elements != nullptr) {
    position = first_of(*op.elements, kind).value_or(0);
    birth = describe_birth(*op.elements, output.health, kind, position);
  } else {
    birth.detail = output.flagged ? BirthDetail::kFlag : BirthDetail::kCounts;
    birth.shape = {output.health.count};
    birth.count = count_of(output.health, kind);
  }
  birth.inferred = true;
  for (const Inflow& input : op.inputs.first(std::min(op.inputs.size(), kMaxEvidence))) {
    Evidence& evidence =
        birth.operands.emplace_back(Evidence{.dtype = output.dtype, .producer = input.producer});
    if (input.value == nullptr) continue;
    evidence.health = input.value->summary();
    if (op.traits.is(kElementwise))
      evidence.value = element_of(*input.value, evidence.health, birth, position);
  }
  return birth;
}

BirthKind kind_of(const SummarisedOp& op, const Birth& birth) {
  const BirthKind singular = std::isnan(birth.value) ? BirthKind::kDomain : BirthKind::kPole;
  if (!birth.masks.empty() || op.traits.is(kHasPoles)) return singular;
  if (op.traits.is(kDivides)) {
    return std::isnan(birth.value) || holds_zero(divisor_of(op)).value_or(true) ? singular
                                                                                : BirthKind::kOverflow;
  }
  const bool has_empty_input =
      std::any_of(birth.operands.begin(), birth.operands.end(), [](const Evidence& operand) {
        return operand.health.knows(Health::kCount) && operand.health.count == 0;
      });
  return op.traits.is(kArithmetic) && !has_empty_input ? BirthKind::kOverflow : singular;
}

std::vector<uint32_t> masks_among(const SummarisedOp& op) {
  std::vector<uint32_t> sites;
  for (const Inflow& input : op.inputs) {
    for (const OriginPtr& origin :
         any(input.origins) || op.traits.is(kSingular) ? input.origins : input.possible) {
      if (!origin || !is_blameless(op.traits, *origin)) continue;
      const uint32_t site = origin->birth->record.site;
      if (std::find(sites.begin(), sites.end(), site) == sites.end()) sites.push_back(site);
    }
  }
  return sites;
}

}  // namespace

Health SummarisedValue::summary() const {
  return unsummarised != nullptr ? summarize({unsummarised, dtype, *shape}, {.threads = 1}) : health;
}

void absorb(Origins& origins, const Origins& more) {
  for (const ValueClass kind : kBadClasses) {
    OriginPtr& kept = origins[kind];
    const OriginPtr& other = more[kind];
    if (!other) continue;
    // Of one birth's values, the one that was computed with is no longer a mere placeholder.
    if (!kept || blamed_before(*other, *kept) ||
        (other->birth == kept->birth && other->spread && !kept->spread))
      kept = other;
  }
}

void SummaryLineage::follow(const SummarisedOp& op, SummarisedValue& output) {
  Origins origins;  // the output may be an input too, in a loop
  const ValueClass guessed = output.flagged ? guess_class(op, ledger_.hints(op.moment.site)) : kFinite;
  for (const ValueClass kind : kBadClasses) {
    if (kind == guessed || holds(output.health, kind)) origins[kind] = origin_of(op, output, kind);
  }
  output.origins = std::move(origins);
}

OriginPtr SummaryLineage::origin_of(const SummarisedOp& op, const SummarisedValue& output, ValueClass kind) {
  OriginPtr best;
  const auto consider = [&](const OriginPtr& origin) {
    if (!origin || !can_give(op.traits, *origin, kind)) return;
    const auto rank = [&](const Origin& one) {
      return std::pair(is_blameless(op.traits, one), one.value_class != kind);
    };
    if (!best || rank(*origin) < rank(*best) ||
        (rank(*origin) == rank(*best) && blamed_before(*origin, *best)))
      best = origin;
  };
  for (const Inflow& input : op.inputs) std::for_each(input.origins.begin(), input.origins.end(), consider);
  // A mask that a logarithm or a division meets does not explain their own infinities away, but nor can a
  // summary tell the two apart; so only the unsure origins yield to such an op.
  const bool only_nan = readily_makes(op, output, kind) && op.traits.is(kSingular);
  for (const Inflow& input : op.inputs) {
    if (best && !is_blameless(op.traits, *best)) break;
    for (const OriginPtr& origin : input.possible)
      consider(only_nan && origin && origin->value_class != kNan ? nullptr : origin);
  }
  if (!best) best = give_birth(op, output, kind);
  const Birth& birth = best->birth->record;
  if (birth.sequence == op.moment.sequence && birth.site == op.moment.site && best->value_class == kind)
    return best;
  if (op.traits.is(kContracts) && op.moment.phase == Phase::kForward) best->birth->entered_layers = true;
  return pass_through(best, op.moment, kind, !op.traits.is(kElementwise | kMoves));
}

OriginPtr SummaryLineage::give_birth(const SummarisedOp& op, const SummarisedValue& output, ValueClass kind) {
  Birth birth = describe(op, output, kind);
  if (kind == kNan || op.traits.is(kLoss)) birth.masks = masks_among(op);
  const auto gravest = std::max_element(op.inputs.begin(), op.inputs.end(),
                                        [](const Inflow& a, const Inflow& b) { return a.doubt < b.doubt; });
  const Inflow::Doubt doubt =
      gravest == op.inputs.end() || !birth.masks.empty() ? Inflow::kNone : gravest->doubt;
  if (doubt == Inflow::kUnrecorded && !surely_makes(op, output, kind)) {
    birth.kind = BirthKind::kUnrecorded;
    if (!unrecorded_) unrecorded_ = ledger_.give_birth({std::move(birth)}, op.moment);
    return unrecorded_;
  }

  // A caller's own ops were recorded, so what it hands over is suspect only if this op cannot overflow to it.
  const bool may_overflow = doubt == Inflow::kFromCaller && kind != kNan && !op.traits.is(kMoves);
  const bool came_in = doubt != Inflow::kNone && doubt != Inflow::kUnrecorded && !may_overflow &&
                       !readily_makes(op, output, kind);
  if (!came_in && !op.is_constant) {
    birth.kind = kind_of(op, birth);
    return ledger_.give_birth({.record = std::move(birth), .exponential = op.traits.is(kExponential)},
                              op.moment);
  }
  Moment moment = op.moment;
  if (came_in && gravest->entry != 0) moment.site = gravest->entry;
  const bool is_mask = kind == kNegInf && op.traits.is(kElementwise | kMoves);
  const bool is_literal = op.is_constant && (kind != kNan || ledger_.hints(moment.site).names_nan);
  birth.kind = is_mask || is_literal ? BirthKind::kLiteral : BirthKind::kExternal;
  birth.operands.clear();
  if (!op.traits.is(kElementwise) && moment.site != op.moment.site) {  // what is known is of the op's output
    birth = {.kind = birth.kind, .value = birth.value, .inferred = true};
    birth.detail = output.flagged ? BirthDetail::kFlag : BirthDetail::kCounts;
  }
  return ledger_.give_birth({std::move(birth)}, moment);
}

void SummaryLineage::judge(SinkKind kind, const Moment& now, const SummarisedValue& value,
                           const std::string& name) {
  const bool is_all_bad = value.health.count > 0 && value.health.neg_inf == value.health.count;
  for (const OriginPtr& origin : value.origins) {
    if (!origin || (kind == SinkKind::kDecision && origin->value_class != kNan)) continue;
    // A dump has no record of a loss scaler, but this is how one finds its scale.
    if (kind == SinkKind::kEscape && origin->birth->tested && origin->through_derivative &&
        origin->kind() == BirthKind::kOverflow)
      continue;
    Sink sink{.kind = kind, .elements = value.health.count, .name = name, .intent = intent_of(*origin)};
    // A dump shows a value only where it is written, so one from outside may be what an unseen op computed.
    const bool is_doubtful = sink.intent == Intent::kMarker
                                 ? origin->kind() != BirthKind::kLiteral
                                 : sink.intent == Intent::kComputedMask && is_all_bad;
    if (kind == SinkKind::kCrash ? !origin->birth->silenced : kind != SinkKind::kEscape && is_doubtful)
      sink.intent = Intent::kComputed;
    if (kind == SinkKind::kWeight && origin->value_class == kNan && !is_expected(sink))
      weights_are_ruined_ = true;
    // A flag may stand for a log-probability of -inf, so that decision is only doubtful.
    Origin arrived = *origin;
    if (kind == SinkKind::kDecision && value.flagged) arrived.value_class = kNegInf;
    enter_sink(ledger_, arrived, now, std::move(sink));
  }
}

}  // namespace whynan
