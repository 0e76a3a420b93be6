#include "whynan/lineage/lineage.h"

#include <algorithm>

#include "whynan/lineage/attribution.h"
#include "whynan/lineage/estimates.h"
#include "whynan/lineage/exchange.h"
#include "whynan/lineage/intent.h"
#include "whynan/lineage/kept_values.h"
#include "whynan/lineage/true_values.h"

namespace whynan {
namespace {

using namespace op_flag;

bool is_tensor_with_values(const Operand& operand) {
  return operand.storage != nullptr && operand.has_values();
}

void mark_unread(OpCall& call) {
  if (call.inputs.empty() || call.inputs[0].storage == nullptr) return;
  Operand& first = call.inputs[0];
  if (call.op.is(kTemplate) || (call.op.is(kOverwrites) && first.written)) first.unread = true;
}

bool is_overwritten(const OpCall& call, const Operand& input) {
  return input.has_values() && call.overwrites(input);
}

// Copies the bytes between the operand's first and last element, so that its strides still hold.
SavedInputs::Copy copy_of(const Operand& input, size_t index) {
  const auto [low, high] = byte_range(input.view);
  const char* data = static_cast<const char*>(input.view.data);
  return {index, {data + low, data + high}, -low};
}

void restore(OpCall& call, SavedInputs& saved) {
  call.sources = std::move(saved.sources);
  for (Operand& input : call.inputs) input.lost = is_overwritten(call, input);
  for (const SavedInputs::Copy& copy : saved.copies) {
    call.inputs[copy.operand].view.data = copy.bytes.data() + copy.first;
    call.inputs[copy.operand].lost = false;
  }
  // Another thread, or a hook, has overwritten it while the op ran.
  for (const Source& source : call.sources) {
    Operand& input = call.inputs[source.operand];
    if (!input.storage->taint) input.lost = true;
  }
}

// An op's name may cover a reduction too, as max does.
void confirm_elementwise(OpCall& call) {
  for (const Operand& output : call.outputs) {
    for (const Operand& input : call.inputs) {
      if (!input.unread && !broadcasts_to(input.view.shape, output.view.shape))
        call.op.flags &= ~(kElementwise | kSelects);
    }
  }
}

void note_write(const OpCall& call, const Operand& output) {
  Storage& storage = *output.storage;
  storage.producer = call.moment.site;
  storage.largest = output.health.largest;
  const bool is_finite = !output.health.has_non_finite();
  if (output.covers_storage()) {
    // Integers may yet be viewed as floats.
    storage.scanned = is_inexact(output.view.dtype) && output.health.knows(Health::kFlags);
    storage.arrival_kind = BirthKind::kExternal;
    storage.arrival = call.moment;
    storage.receipts.clear();
    if (is_finite) storage.taint.reset();
  } else if (storage.taint && is_finite) {
    storage.taint->note_finite_write();
  }
}

// Whether a value that it has not seen written could leave no sign in the op's floats.
bool may_hide_input(const OpCall& call) {
  return call.op.is(kDecides | kCompares | kEscapes) || call.op.is_opaque ||
         (call.op.is(kCasts) && !std::ranges::all_of(call.outputs, &Operand::has_values));
}

// If so, a factorisation has no other reason for an error than the values.
bool has_shapes_to_factorise(const OpCall& call) {
  if (call.inputs.empty()) return false;
  if (!call.inputs[0].has_values()) return true;  // the codes that an earlier one wrote
  int64_t order = -1;
  const auto is_square = [&](const Operand& input) {
    const ShapeView shape = input.view.shape;
    if (shape.size() < 2 || shape.back() != shape[shape.size() - 2]) return false;
    order = shape.back();
    return true;
  };
  const auto fits = [&](const Operand& input) {
    const ShapeView shape = input.view.shape;
    return !is_tensor_with_values(input) ||
           (input.view.dtype == call.inputs[0].view.dtype &&
            std::ranges::count(shape.last(std::min<size_t>(shape.size(), 2)), order) > 0);
  };
  return std::ranges::any_of(call.inputs, is_square) && std::ranges::all_of(call.inputs, fits);
}

}  // namespace

void Lineage::settle_traits(OpCall& call) {
  mark_unread(call);
  confirm_elementwise(call);
}

bool Lineage::scans_on_arrival(const OpTraits& op, const Operand& output) {
  // A larger tensor from outside may be a mapped data set, so only the parts that ops read are scanned.
  constexpr int64_t kMaxBytes = int64_t{256} << 20U;
  return op.is(kIntroduces) && is_inexact(output.view.dtype) && output.storage_bytes <= kMaxBytes;
}

Storage Lineage::snapshot(const Operand& input, const Moment& now) {
  Storage& storage = *input.storage;
  sinks_.inspect_indices(input, now);
  Storage copy{.id = storage.id, .producer = storage.producer, .largest = storage.largest, .scanned = true};
  copy.compared = storage.compared;
  if (!input.has_values()) return copy;
  arrivals_.scan(input, now);
  std::vector<Source> sources;
  arrivals_.collect(input, 0, now, sources);
  for (const Source& source : sources) {
    if (!copy.taint) copy.taint = std::make_unique<Taint>();
    copy.taint->adopt(either(copy.taint->origin_of(source.origin->value_class), source.origin));
  }
  return copy;
}

void Lineage::find_sources(OpCall& call, bool in_place) {
  for (size_t index = 0; index < call.inputs.size(); ++index) {
    const Operand& input = call.inputs[index];
    if (input.storage == nullptr || input.unread) continue;
    if (input.storage->decided_by) sinks_.inspect_indices(input, call.moment);
    if (!input.has_values()) continue;
    // Any other unscanned value shows in the output, and look_again finds it then.
    const bool is_due = in_place || call.op.is(kDecides | kCasts) || input.covers_storage() ||
                        !input.storage->receipts.empty() ||
                        input.storage->arrival_kind == BirthKind::kUnchecked;
    if (!input.is_readable() || (!input.storage->scanned && is_due) ||
        (input.storage->lent && may_hide_input(call))) {
      arrivals_.scan(input, call.moment);
    }
    if (input.storage->taint) arrivals_.collect(input, index, call.moment, call.sources);
  }
}

// Before an op is blamed: memory that is shared with NumPy, say, can change with no op at all.
void Lineage::look_again(OpCall& call) {
  const auto has_nan = [](const Operand& output) { return output.health.has_nan; };
  const auto is_nan = [](const Source& source) { return source.origin->value_class == kNan; };
  const bool unexplained =
      call.sources.empty() || (std::any_of(call.outputs.begin(), call.outputs.end(), has_nan) &&
                               std::none_of(call.sources.begin(), call.sources.end(), is_nan));
  for (size_t index = 0; index < call.inputs.size(); ++index) {
    const Operand& input = call.inputs[index];
    if (!is_tensor_with_values(input)) continue;
    const Taint* taint = input.storage->taint.get();
    // Where a device did not read it, the view may hold whatever its storage does.
    if (taint != nullptr && !input.is_readable() && !input.health.knows(Health::kFlags) &&
        !taint->describes(input)) {
      for (const ValueClass kind : kBadClasses) {
        if (taint->origin_of(kind)) call.sources.push_back({index, taint->origin_of(kind)});
      }
    }
    if (input.lost || taint != nullptr) continue;
    if (input.storage->scanned && !unexplained) continue;
    arrivals_.scan(input, call.moment);
    arrivals_.collect(input, index, call.moment, call.sources);
  }
}

void Lineage::add_scalars(OpCall& call) {
  for (size_t index = 0; index < call.inputs.size(); ++index) {
    if (call.inputs[index].storage != nullptr) continue;
    const double value = load_at(call.inputs[index].view, 0);
    if (std::isfinite(value)) continue;
    call.sources.push_back({index, arrivals_.adopt_scalar(call, value)});
  }
}

void Lineage::introduce(const OpCall& call) {
  for (const Operand& output : call.outputs) {
    Storage& storage = *output.storage;
    if (storage.arrival.site != 0) continue;  // another view of memory that is already known
    storage.producer = call.moment.site;
    storage.arrival = call.moment;
    storage.arrival_kind = call.op.is(kAllocates) ? BirthKind::kUninitialised : BirthKind::kExternal;
    if (scans_on_arrival(call.op, output)) {
      arrivals_.scan(output, call.moment);
      if (storage.taint) suspicion_ = true;
    }
  }
}

void Lineage::store(const OpCall& call, const Operand& output, const Labels& labels) {
  Storage& storage = *output.storage;
  if (!storage.taint) storage.taint = std::make_unique<Taint>();
  storage.taint->write(output, labels);
  note_overwrite(output);
  // Results from a device come late, and by then a new tensor may have been made a leaf.
  const bool is_old = storage.producer != 0 || call.overwrites(output);
  const bool updates_weight = storage.weight && is_old && call.moment.phase == Phase::kOptimizer &&
                              !ledger_.hints(call.moment.site).in_optimizer;
  const auto look_at = [&](const OriginPtr& origin) {
    if (!origin || is_expected(intent_of(*origin), SinkKind::kBuffer)) return;
    suspicion_ = true;
    if (storage.lent && !call.op.is_opaque) sinks_.note_unseen_use(*origin, *storage.lent);
    if (updates_weight) sinks_.inspect_arrival(output, origin, call.moment, {.kind = SinkKind::kWeight});
  };
  std::for_each(labels.by_class.begin(), labels.by_class.end(), look_at);
  std::for_each(labels.palette.begin(), labels.palette.end(), look_at);
}

void Lineage::follow(OpCall& call) {
  look_again(call);
  add_scalars(call);
  call.inside = ledger_.run_of(call.moment);
  const KeptValues kept_values(call, arrivals_);
  // An output may be an input too, so nothing is stored until all are attributed.
  std::vector<Labels> labels(call.outputs.size());
  std::vector<std::unordered_map<int64_t, double>> true_values(call.outputs.size());
  std::vector<double> true_sizes(call.outputs.size());
  const bool roughly = sinks_.weights_are_ruined();
  for (size_t index = 0; index < call.outputs.size(); ++index) {
    if (!call.outputs[index].health.has_non_finite() || kept_values.is_unchanged(index)) continue;
    labels[index] = attribute(call, index, ledger_, roughly, {}, kept_values.labels(index));
    if (roughly) continue;
    true_values[index] = true_values_of(call, index, labels[index]);
    if (!call.outputs[index].is_readable()) true_sizes[index] = estimate_true_size(call, call.outputs[index]);
  }
  sinks_.inspect(call);
  for (size_t index = 0; index < call.outputs.size(); ++index) {
    const Operand& output = call.outputs[index];
    if (!output.health.has_non_finite() || kept_values.is_unchanged(index)) continue;
    store(call, output, labels[index]);
    output.storage->taint->true_size = true_sizes[index];
    auto& kept = output.storage->taint->true_values;
    if (!output.covers_storage()) true_values[index].merge(kept);
    kept = std::move(true_values[index]);
  }
}

SavedInputs Lineage::before(OpCall& call) {
  mark_unread(call);
  note_delivery(call);
  find_sources(call, true);
  SavedInputs saved{std::move(call.sources)};
  for (const Operand& input : call.inputs) {
    if (input.written && !input.is_readable() && !(input.may_keep && input.unread) && input.storage->taint)
      input.storage->taint->give_up(input);
  }
  if (saved.sources.empty() || sinks_.weights_are_ruined()) return saved;
  for (size_t index = 0; index < call.inputs.size(); ++index) {
    if (is_overwritten(call, call.inputs[index]) && call.inputs[index].is_readable())
      saved.copies.push_back(copy_of(call.inputs[index], index));
  }
  return saved;
}

void Lineage::after(OpCall& call, SavedInputs* saved) {
  if (call.exchange != nullptr) {
    find_sources(call, true);
    return note_exchange(call, ledger_);
  }
  if (skips_check(call.op)) return introduce(call);
  mark_unread(call);
  const bool is_finite = std::none_of(call.outputs.begin(), call.outputs.end(),
                                      [](const Operand& output) { return output.health.has_non_finite(); });
  if (saved == nullptr) {
    find_sources(call, false);
  } else if (!is_finite || !saved->sources.empty()) {
    restore(call, *saved);
  }
  if (!is_finite || !call.sources.empty()) {
    confirm_elementwise(call);
    is_finite ? sinks_.inspect(call) : follow(call);
  }
  if (call.op.divides_by_norm && is_finite && call.sources.empty()) sinks_.inspect_norm(call);
  const bool may_compare = !call.sources.empty() || sinks_.has_met_comparison();
  const std::shared_ptr<const Comparison> comparison = may_compare ? sinks_.follow_comparison(call) : nullptr;
  note_loans(call);
  for (const Operand& output : call.outputs) {
    note_write(call, output);
    if (comparison || (output.storage->compared && output.covers_storage()))
      output.storage->compared = comparison;
  }
}

void Lineage::failed(OpCall& call) {
  const bool factorises = call.op.is(kFactorises) && has_shapes_to_factorise(call);
  const bool checks_values = factorises || call.op.checks_values;
  // What else whynan knows the workings of raises its errors whatever the values are.
  if (!checks_values && (call.op.flags != 0 || call.op.divides_by_norm)) return;
  mark_unread(call);
  find_sources(call, true);
  if (call.sources.empty() && factorises) sinks_.note_refusal(call);
  sinks_.inspect_failure(call, checks_values);
}

void Lineage::lend(Storage& storage, const Moment& now) {
  if (!storage.lent) storage.lent = now;
  has_lent_memory_ = true;
  sinks_.note_unseen_uses(storage, now);
}

// A foreign call may keep an address, and any unknown code may go beyond the part that was checked.
void Lineage::note_loans(const OpCall& call) {
  for (const Operand& input : call.inputs) {
    if (!input.read_earlier && (!input.may_keep || input.covers_storage())) continue;
    if (!input.storage->lent) input.storage->lent = call.moment;
    has_lent_memory_ = true;
    const auto is_wiped = [&](const Operand& output) {
      return output.storage == input.storage && output.covers_storage() && !output.health.has_non_finite();
    };
    if (input.read_earlier && std::ranges::any_of(call.outputs, is_wiped))
      sinks_.note_unseen_uses(*input.storage, call.moment);
  }
}

void Lineage::judge(SinkKind kind, const Moment& now, std::span<Operand> tensors,
                    std::span<const std::string> names) {
  std::vector<Source> sources;
  for (size_t index = 0; index < tensors.size(); ++index) {
    const Operand& tensor = tensors[index];
    sinks_.inspect_indices(tensor, now);
    if (kind == SinkKind::kEscape) sinks_.inspect_outcome(tensor, now);
    if (!tensor.has_values()) continue;
    const BirthKind arrival = tensor.storage->arrival_kind;
    const bool is_due = kind != SinkKind::kEscape || !tensor.storage->receipts.empty() ||
                        arrival == BirthKind::kUnchecked || arrival == BirthKind::kUnrepeated;
    if (((!tensor.storage->scanned || !tensor.is_readable()) && is_due) || tensor.storage->lent)
      arrivals_.scan(tensor, now);
    arrivals_.collect(tensor, index, now, sources);
  }
  if (kind == SinkKind::kLoss && sources.empty()) ledger_.note_finite_loss(now);
  std::unordered_map<const LiveBirth*, std::pair<int64_t, size_t>> hits;  // how many tensors, and the last
  for (const Source& source : sources) {
    auto& [count, last] = hits[source.origin->birth.get()];
    if (count == 0 || last != source.operand) ++count;
    last = source.operand;
  }
  std::stable_sort(sources.begin(), sources.end(),
                   [](const Source& a, const Source& b) { return blamed_before(*a.origin, *b.origin); });
  for (const Source& source : sources) {
    sinks_.inspect_arrival(tensors[source.operand], source.origin, now,
                           {.kind = kind,
                            .name = names.empty() ? "" : names[source.operand],
                            .tensors_hit = hits[source.origin->birth.get()].first,
                            .tensors = static_cast<int64_t>(tensors.size())});
  }
}

}  // namespace whynan
