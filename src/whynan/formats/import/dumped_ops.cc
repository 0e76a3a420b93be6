#include "whynan/formats/import/dumped_ops.h"

#include <algorithm>

#include "whynan/base/thresholds.h"
#include "whynan/health/scan.h"
#include "whynan/lineage/attribution.h"
#include "whynan/lineage/intent.h"

namespace whynan::tfdbg {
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

// What lineage asks of an operand beyond its summary. An Operand only points to these.
struct Backing {
  Storage storage;
  int64_t count = 0;
};

// With no elements, all that is known of its shape is their number, which is 0 if that is unknown too.
Operand summary_operand(const SummarisedValue& value, Backing& backing) {
  backing.count = value.health.count;
  return {.view = {nullptr, value.dtype, {&backing.count, 1}},
          .storage = &backing.storage,
          .summarised = true,
          .detail = value.flagged ? BirthDetail::kFlag : BirthDetail::kCounts,
          .health = value.health};
}

Operand input_operand(const SummarisedOp& op, const Inflow& input, DType usual, Backing& backing) {
  backing.storage.producer = input.producer;
  Operand operand{.view = {.dtype = usual}, .storage = &backing.storage, .summarised = true};
  if (input.value == nullptr) return operand;
  const SummarisedValue& value = *input.value;
  const void* elements = value.elements.empty() ? value.unsummarised : value.elements.data();
  // An input's elements are evidence only beside the output's, which say where to look.
  if (elements != nullptr && op.elements != nullptr)
    return {.view = {elements, value.dtype, *value.shape}, .storage = &backing.storage};
  if (value.health.knows(Health::kCount)) operand = summary_operand(value, backing);
  operand.view.dtype = value.dtype != DType::kUnknown ? value.dtype : usual;
  operand.health = value.summary();
  return operand;
}

void add_sources(const Origins& origins, size_t operand, std::vector<Source>& sources) {
  for (const OriginPtr& origin : origins) {
    if (origin) sources.push_back({operand, origin});
  }
}

// An infinity that only may have come in does not explain away those of a logarithm or a division.
void add_guesses(const SummarisedOp& op, const SummarisedValue& output, size_t input,
                 std::vector<Source>& sources) {
  for (const OriginPtr& origin : op.inputs[input].possible) {
    if (!origin) continue;
    const ValueClass kind = origin->value_class;
    if (kind == kNan || !op.traits.is(kSingular) || !readily_makes(op, output, kind))
      sources.push_back({.operand = input, .origin = origin, .is_guess = true});
  }
}

// Whether a value that looks meant may not be so.
bool is_in_doubt(SinkKind kind, const Origin& origin, const Health& health) {
  const Intent intent = intent_of(origin);
  if (kind == SinkKind::kCrash) return intent != Intent::kSilenced;  // CheckNumerics refuses a mask too
  if (kind == SinkKind::kEscape) return false;
  // A dump shows a value only where it is written, so one from outside may be what an unseen op computed.
  if (intent == Intent::kMarker) return origin.kind() != BirthKind::kLiteral;
  return intent == Intent::kComputedMask && health.count > 0 && health.neg_inf == health.count;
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

void DumpedOps::follow(const SummarisedOp& op, SummarisedValue& output) {
  std::vector<Backing> backings(op.inputs.size() + 1);
  Operand result = summary_operand(output, backings.back());
  if (output.flagged) {
    const ValueClass guess = guess_class(op, ledger_.hints(op.moment.site));
    result.health.has_nan |= guess == kNan;
    result.health.has_pos_inf |= guess == kPosInf;
    result.health.has_neg_inf |= guess == kNegInf;
  }
  Landmarks landmarks;
  if (op.elements != nullptr) {
    for (const ValueClass kind : kBadClasses) {
      if (holds(result.health, kind)) landmarks.first[kind] = first_of(*op.elements, kind).value_or(0);
    }
    result.view.shape = op.elements->shape;
    result.detail = BirthDetail::kElement;
    result.landmarks = &landmarks;
  }

  std::vector<Operand> inputs;
  inputs.reserve(op.inputs.size());
  OpCall call{.op = op.traits, .moment = op.moment, .outputs = {&result, 1}};
  for (size_t index = 0; index < op.inputs.size(); ++index) {
    inputs.push_back(input_operand(op, op.inputs[index], output.dtype, backings[index]));
    add_sources(op.inputs[index].origins, index, call.sources);
    add_guesses(op, output, index, call.sources);
  }
  call.inputs = inputs;
  const auto unseen = [&](const Birth& birth) { return unseen_origin(op, output, birth); };
  output.origins = attribute(call, 0, ledger_, false, std::ref(unseen)).by_class;
}

OriginPtr DumpedOps::unseen_origin(const SummarisedOp& op, const SummarisedValue& output,
                                   const Birth& examined) {
  const ValueClass kind = class_of(examined.value);
  const auto worst = std::max_element(op.inputs.begin(), op.inputs.end(),
                                      [](const Inflow& a, const Inflow& b) { return a.doubt < b.doubt; });
  const Inflow::Doubt doubt =
      worst == op.inputs.end() || !examined.masks.empty() ? Inflow::kNone : worst->doubt;
  Birth birth = examined;
  birth.true_value.reset();
  if (doubt == Inflow::kUnrecorded && !surely_makes(op, output, kind)) {
    birth.kind = BirthKind::kUnrecorded;
    if (!unrecorded_) unrecorded_ = ledger_.give_birth({std::move(birth)}, op.moment);
    return unrecorded_;
  }

  // A caller's own ops were recorded, so what it hands over is suspect only if this op cannot overflow to it.
  const bool may_overflow = doubt == Inflow::kFromCaller && kind != kNan && !op.traits.is(kMoves);
  const bool came_in = doubt != Inflow::kNone && doubt != Inflow::kUnrecorded && !may_overflow &&
                       !readily_makes(op, output, kind);
  if (!came_in && !op.is_constant) return nullptr;
  Moment moment = op.moment;
  if (came_in && worst->entry != 0) moment.site = worst->entry;
  const bool is_mask = kind == kNegInf && op.traits.is(kElementwise | kMoves);
  const bool is_literal = op.is_constant && (kind != kNan || ledger_.hints(moment.site).names_nan);
  birth.kind = is_mask || is_literal ? BirthKind::kLiteral : BirthKind::kExternal;
  birth.operands.clear();
  if (!op.traits.is(kElementwise) && moment.site != op.moment.site) {  // what is known is of the op's output
    birth = {.kind = birth.kind, .value = birth.value};
    birth.detail = output.flagged ? BirthDetail::kFlag : BirthDetail::kCounts;
  }
  return ledger_.give_birth({std::move(birth)}, moment);
}

void DumpedOps::read_by(uint32_t flags, const Moment& now, const SummarisedValue& value) {
  Backing backing;
  Operand input = summary_operand(value, backing);
  Operand result{.view = {.dtype = DType::kInt64}, .summarised = true};
  OpCall call{.op = {flags}, .moment = now, .inputs = {&input, 1}, .outputs = {&result, 1}};
  add_sources(value.origins, 0, call.sources);
  sinks_.inspect(call);
}

void DumpedOps::use_as(SinkKind kind, const Moment& now, const SummarisedValue& value,
                       const std::string& name) {
  Backing backing;
  const Operand tensor = summary_operand(value, backing);
  for (const OriginPtr& origin : value.origins) {
    if (!origin) continue;
    Sink sink{.kind = kind, .elements = tensor.elements(), .name = name};
    if (is_in_doubt(kind, *origin, value.health)) {
      sinks_.report(*origin, now, std::move(sink), Intent::kComputed);
    } else {
      sinks_.inspect_arrival(tensor, origin, now, std::move(sink));
    }
  }
}

}  // namespace whynan::tfdbg
