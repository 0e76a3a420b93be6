#include "whynan/lineage/arrivals.h"

#include <algorithm>

#include "whynan/health/masks.h"
#include "whynan/lineage/birth.h"
#include "whynan/lineage/exchange.h"
#include "whynan/lineage/loaded_tensors.h"
#include "whynan/lineage/operand_values.h"

namespace whynan {
namespace {

constexpr size_t kMaxErrors = 64;

// An x86 processor sets the sign of each NaN that it makes, while a parsed or written NaN has none.
bool could_have_made(const OpTraits& op, double nan) {
#if defined(__x86_64__)
  return std::signbit(nan) || !op.is(op_flag::kArithmetic | op_flag::kDivides);
#else
  return true;
#endif
}

bool is_written_out(ValueClass kind, const Health& health, const SiteHints& hints) {
  if (kind == kNan) return hints.names_nan && !hints.loads_weights;
  return hints.names_infinity || is_zero_or_infinite(health);
}

}  // namespace

void Arrivals::note(const OutsideError& error) {
  if (errors_.size() == kMaxErrors) errors_.pop_front();
  errors_.push_back(error);
}

const OutsideError* Arrivals::cause_of(double value, const Moment& arrival) const {
  const auto last = [&](const auto& from, bool wants_nan) {
    return std::find_if(from, errors_.rend(), [&](const OutsideError& error) {
      if (error.moment.sequence > arrival.sequence || (error.kind == BirthKind::kDomain) != wants_nan)
        return false;
      return !wants_nan || could_have_made(error.op, value);
    });
  };
  const auto cause = last(errors_.rbegin(), std::isnan(value));
  if (cause == errors_.rend()) return nullptr;
  // Plain arithmetic makes NaN only from an infinity, and a computed infinity keeps the blame.
  if (std::isnan(value) && cause->op.is(op_flag::kArithmetic)) {
    const auto infinity = last(cause, false);
    if (infinity != errors_.rend() && infinity->moment.step == cause->moment.step) return &*infinity;
  }
  return &*cause;
}

OriginPtr Arrivals::receive(const Receipt& receipt, const Operand& operand, ValueClass kind,
                            size_t position) {
  if (receipt.own[kind]) return receipt.own[kind];
  LiveBirth birth{.record = describe_birth(operand, summary_of(operand), kind, position)};
  birth.record.kind = BirthKind::kReceived;
  birth.record.received = receipt.exchange;
  return ledger_.give_birth(std::move(birth), receipt.moment);
}

void Arrivals::replace_hidden_origins(const Operand& operand) {
  if (!operand.is_readable() || !operand.view.strides.empty()) return;
  const int size = info(operand.view.dtype).size;
  for (Receipt& receipt : operand.storage->receipts) {
    const int64_t begin = std::max(receipt.begin, operand.offset);
    const int64_t end = std::min(receipt.end, operand.offset + operand.elements() * size);
    if (!receipt.hides_origins || begin >= end) continue;
    receipt.hides_origins = end - begin < receipt.end - receipt.begin;
    const std::array shape{(end - begin) / size};
    const Operand part{.view = {static_cast<const char*>(operand.view.data) + begin - operand.offset,
                                operand.view.dtype, shape},
                       .storage = operand.storage,
                       .offset = begin,
                       .storage_bytes = operand.storage_bytes};
    Labels labels;
    for (const ValueClass kind : kBadClasses) {
      if (const auto position = first_of(part, kind))
        labels.by_class[kind] = receive(receipt, part, kind, *position);
    }
    operand.storage->taint->write(part, labels);
  }
}

void Arrivals::adopt(const Operand& operand, ValueClass kind, const Moment& now) {
  const std::optional<size_t> position = first_of(operand, kind);
  if (!position) return;
  Storage& storage = *operand.storage;
  if (!storage.taint) storage.taint = std::make_unique<Taint>();
  if (const Receipt* receipt = receipt_for(operand, *position))
    return storage.taint->adopt(receive(*receipt, operand, kind, *position));
  Moment moment = storage.arrival.site != 0 ? storage.arrival : now;
  if (storage.scanned) moment = {moment.site, now.sequence, now.step};  // written behind the runtime's back
  // Memory from `empty` is lent in order to be filled.
  const bool is_by_borrower =
      storage.lent && (storage.scanned || storage.arrival_kind == BirthKind::kUninitialised);
  if (is_by_borrower) moment = {storage.lent->site, now.sequence, now.step};
  const SiteHints hints = ledger_.hints(moment.site);
  const Health health = summary_of(operand);
  LiveBirth birth{.record = describe_birth(operand, health, kind, *position), .loaded = hints.loads_weights};
  birth.record.kind = storage.arrival_kind;
  // With no op to go by, -inf alone among finite values is far more often a mask than a fault.
  const bool may_be_mask = kind == kNegInf && is_partly_masked(health);
  if (is_by_borrower) {
    birth.record.kind = may_be_mask    ? BirthKind::kLiteral
                        : kind == kNan ? BirthKind::kDomain
                                       : BirthKind::kOverflow;
    birth.record.inferred = true;
  } else if (storage.arrival_kind == BirthKind::kUnchecked) {
    const bool is_named = kind == kNan ? hints.names_nan : hints.names_infinity;
    if (is_named || (may_be_mask && moment.phase == Phase::kForward)) birth.record.kind = BirthKind::kLiteral;
  } else if (storage.arrival_kind == BirthKind::kExternal) {
    const double value = first_value_of(operand, kind, *position);
    if (is_written_out(kind, health, hints)) {
      birth.record.kind = BirthKind::kLiteral;
    } else if (const OutsideError* error = birth.loaded ? nullptr : cause_of(value, moment)) {
      birth.record.kind = error->kind;
      birth.record.inferred = birth.outside = true;
      moment = error->moment;
    }
  }
  LoadedTensors::instance().name(operand, birth);
  storage.taint->adopt(ledger_.give_birth(std::move(birth), moment));
}

OriginPtr Arrivals::adopt_scalar(const OpCall& call, double value) {
  const SiteHints hints = ledger_.hints(call.moment.site);
  const bool is_nan = std::isnan(value);
  const OutsideError* error = cause_of(value, {.sequence = call.moment.sequence - 1});
  if (error != nullptr && (value < 0 || error->moment.step != call.moment.step)) error = nullptr;
  // Masks are added and multiplied in, but nobody means to compute with a NaN, or to update by an infinity.
  const bool is_suspect = is_nan || error != nullptr || call.moment.phase == Phase::kOptimizer;
  const bool is_spelled_out = is_nan ? hints.names_nan : hints.names_infinity;
  const TensorView& output = call.outputs[0].view;
  LiveBirth birth{.record = {.kind = BirthKind::kLiteral, .value = value, .dtype = output.dtype}};
  if (!is_suspect || is_spelled_out || call.op.is(op_flag::kMoves)) {
    birth.record.shape.assign(output.shape.begin(), output.shape.end());
    return ledger_.give_birth(std::move(birth), call.moment);
  }
  birth.record.kind = error != nullptr ? error->kind : BirthKind::kExternal;
  birth.record.inferred = error != nullptr;
  birth.record.operands = {{.value = value}};
  const OriginPtr origin =
      ledger_.give_birth(std::move(birth), error != nullptr ? error->moment : call.moment);
  return pass_through(origin, call.moment, class_of(value), true);
}

void Arrivals::scan(const Operand& operand, const Moment& now) {
  if (!operand.is_readable() && !operand.health.knows(Health::kFlags)) return;
  if (!operand.storage->taint) {
    const Health health = check_of(operand);
    for (const ValueClass kind : kBadClasses) {
      if (holds(health, kind)) adopt(operand, kind, now);
    }
  } else {
    replace_hidden_origins(operand);
    for (const ValueClass kind : operand.storage->taint->contents(operand).unattributed)
      adopt(operand, kind, now);
  }
  if (operand.covers_storage()) operand.storage->scanned = true;
}

void Arrivals::collect(const Operand& operand, size_t index, const Moment& now,
                       std::vector<Source>& sources) {
  if (!operand.storage->taint) return;
  Taint::Contents contents = operand.storage->taint->contents(operand);
  if (!contents.unattributed.empty()) {
    for (const ValueClass kind : contents.unattributed) adopt(operand, kind, now);
    contents = operand.storage->taint->contents(operand);
  }
  for (OriginPtr& origin : contents.origins) sources.push_back({index, std::move(origin)});
}

}  // namespace whynan
