#include "whynan/replay/region.h"

#include <algorithm>

#include "whynan/base/thresholds.h"
#include "whynan/record/lanes.h"
#include "whynan/record/operand_list.h"
#include "whynan/trace/compiled_call.h"

namespace whynan {
namespace {

using Origins = ReplayCache::Origins;

bool is_bad(const Operand& output) { return output.health.has_non_finite(); }
bool is_mask(const OriginPtr& origin) { return !origin || origin->is_deliberate_infinity(); }

std::vector<OriginPtr> origins_in(std::span<const Operand> operands) {
  std::vector<OriginPtr> origins;
  for (const Operand& operand : operands) {
    if (operand.storage == nullptr || !operand.storage->taint || !operand.has_values()) continue;
    for (OriginPtr& origin : operand.storage->taint->contents(operand).origins)
      origins.push_back(std::move(origin));
  }
  return origins;
}

// Rounding may turn the replay's infinity into the call's NaN, and that is still the same fault.
OriginPtr likeliest(std::span<const OriginPtr> origins, ValueClass kind) {
  OriginPtr best;
  for (const OriginPtr& origin : origins) {
    const bool fits = origin->value_class == kind;
    if (!fits && is_mask(origin)) continue;
    const bool best_fits = best && best->value_class == kind;
    if (!best || (fits != best_fits ? fits : blamed_before(*origin, *best))) best = origin;
  }
  if (!best || best->value_class == kind) return best;
  Origin changed = *best;
  changed.value_class = kind;
  changed.spread = true;
  return std::make_shared<Origin>(std::move(changed));
}

// Where the twin is alike element by element, each element keeps its own origin.
void copy_elements(const Operand& twin, const Operand& output, Labels& labels) {
  if (twin.storage == nullptr || !std::ranges::equal(twin.view.shape, output.view.shape)) return;
  const std::vector<OriginPtr> origins = origins_in({&twin, 1});
  const auto is_chosen = [&](const OriginPtr& origin) {
    return labels.by_class[origin->value_class] == origin;
  };
  if (std::ranges::all_of(origins, is_chosen)) return;
  const std::vector<ValueClass> classes = classes_of(output.view, output.view.shape);
  if (classes != classes_of(twin.view, twin.view.shape)) return;
  labels.slots.resize(classes.size());
  walk(twin.view, twin.view.shape, [&](size_t position, int64_t offset) {
    if (classes[position] == kFinite) return true;
    if (const OriginPtr& origin = twin.storage->taint->origin_at(twin, offset, classes[position]))
      labels.slots[position] = labels.slot_for(origin);
    return true;
  });
}

bool covers(const Origins& origins, const Operand& output) {
  return std::ranges::all_of(kBadClasses,
                             [&](ValueClass kind) { return !holds(output.health, kind) || origins[kind]; });
}

// Whether the replay too has a bad value, from an op that it did not see.
bool has_unattributed(std::span<const WhynanOperand> raw) {
  OperandList list;
  return std::ranges::any_of(list.assign(raw), [](const Operand& twin) {
    return twin.has_values() && origins_in({&twin, 1}).empty() &&
           check(twin.view, {.threads = 1}).has_non_finite();
  });
}

// A derivative is taken to have overflowed, since a loss scaler makes it do so by design.
const Op& op_for(std::string_view name, const WhynanCall& call) {
  return Recorder::instance().define_op(std::string(name), false, call.running_node != 0 ? "sum" : "");
}

// A call on the host, with its outputs checked.
class CheckedCall {
 public:
  explicit CheckedCall(const WhynanCall& raw)
      : raw_(raw),
        inputs_(input_list_.assign({raw.inputs, raw.input_count})),
        outputs_(output_list_.assign({raw.outputs, raw.output_count})),
        taken_(origins_in(inputs_)) {
    for (Operand& output : outputs_) {
      output.health = is_inexact(output.view.dtype)
                          ? check(output.view, {.threads = 1})
                          : Health{.known = Health::kCount | Health::kFlags, .count = output.elements()};
    }
  }

  [[nodiscard]] bool gives_non_finite() const { return std::ranges::any_of(outputs_, is_bad); }
  [[nodiscard]] bool takes_only_masks() const { return std::ranges::all_of(taken_, is_mask); }

  [[nodiscard]] int64_t input_elements() const {
    int64_t elements = 0;
    for (const Operand& input : inputs_) elements += input.elements();
    return elements;
  }

  // Weights and large tensors go by what the op that wrote them found, which costs nothing.
  [[nodiscard]] std::vector<ReplayCache::Input> spot_check_inputs() const {
    std::vector<ReplayCache::Input> inputs;
    int64_t room = threshold::kElementsToScan;
    for (const Operand& input : inputs_) {
      const double largest = input.storage != nullptr ? input.storage->largest : 0;
      const bool is_read = !input.differentiable && input.elements() <= room &&
                           (largest == 0 || input.elements() <= threshold::kElementsToSummarise);
      if (is_read) room -= input.elements();
      inputs.push_back({input.view, is_read ? std::nullopt : std::optional(largest)});
    }
    return inputs;
  }

  [[nodiscard]] ReplayCache::Signature looks() const {
    ReplayCache::Signature looks{raw_.stack};
    for (const OriginPtr& origin : taken_) looks.push_back(origin->birth->record.site);
    for (const Operand& output : outputs_) {
      for (const ValueClass kind : kBadClasses) looks.push_back(holds(output.health, kind) ? 1 : 0);
    }
    return looks;
  }

  // For each output. Short of an exact replay, any bad input may be the source.
  [[nodiscard]] std::vector<Labels> labels_from(const Region::Replay& replay) const {
    OperandList twin_list;
    OperandList other_list;
    const std::span<const Operand> twins = twin_list.assign(replay.twins);
    const std::array spares = {origins_in(twins), origins_in(other_list.assign(replay.others)),
                               replay.is_exact ? std::vector<OriginPtr>{} : taken_};
    std::vector<Labels> all(outputs_.size());
    for (size_t index = 0; index < outputs_.size(); ++index) {
      if (!is_bad(outputs_[index])) continue;
      const std::span<const Operand> twin = index < twins.size() ? twins.subspan(index, 1) : twins.first(0);
      const std::vector<OriginPtr> own = origins_in(twin);
      for (const ValueClass kind : kBadClasses) {
        if (!holds(outputs_[index].health, kind)) continue;
        OriginPtr& origin = all[index].by_class[kind] = likeliest(own, kind);
        for (const std::vector<OriginPtr>& spare : spares) {
          if (!origin) origin = likeliest(spare, kind);
        }
      }
      if (!twin.empty()) copy_elements(twin[0], outputs_[index], all[index]);
    }
    return all;
  }

  [[nodiscard]] bool is_explained_by(std::span<const Labels> labels) const {
    return std::ranges::equal(labels, outputs_,
                              [](const Labels& one, const Operand& of) { return covers(one.by_class, of); });
  }

  // Returns the outputs' origins. What `labels` lacks is born here, at an op called `culprit`.
  std::vector<Origins> record(std::span<const Labels> labels, std::string_view culprit) {
    std::vector<Operand> finite;
    std::ranges::remove_copy_if(outputs_, std::back_inserter(finite), is_bad);
    send(op_for(kCompiledCallOp, raw_), raw_.input_count, inputs_, finite);
    std::vector<Origins> origins(outputs_.size());
    for (size_t index = 0; index < outputs_.size(); ++index) {
      Operand& output = outputs_[index];
      if (!is_bad(output)) continue;
      hand_over(labels[index], output, culprit);
      for (const OriginPtr& origin : origins_in({&output, 1})) origins[index][origin->value_class] = origin;
    }
    return origins;
  }

  // Indices and truth values are finite, and do their harm only when they are used.
  void take_decisions(std::span<const WhynanOperand> raw_twins) {
    OperandList twin_list;
    const std::span<const Operand> twins = twin_list.assign(raw_twins);
    for (size_t index = 0; index < std::min(twins.size(), outputs_.size()); ++index) {
      const Storage* twin = twins[index].storage;
      Storage* output = outputs_[index].storage;
      if (twin == nullptr || output == nullptr) continue;
      output->compared = twin->compared;
      output->decided_by = twin->decided_by;
      output->decided_at = twin->decided_at;
    }
  }

 private:
  void send(const Op& op, size_t raw_inputs, std::span<Operand> inputs, std::span<Operand> outputs) const {
    WhynanCall raw = raw_;
    raw.op = &op;
    raw.input_count = raw_inputs;
    const Place place{.op = &op, .stack = raw.stack};
    Recorder::instance().after({raw, inputs, outputs, &place}, nullptr);
  }

  // Lineage is shown the output as a copy of itself that has the origins already.
  void hand_over(const Labels& labels, Operand& output, std::string_view culprit) const {
    static const Op& copy = Recorder::instance().define_op(std::string(kCompiledCallOp), false, "clone");
    TrackedStorage storage;
    storage.scanned = true;
    storage.from_gradient = std::ranges::any_of(inputs_, [](const Operand& input) {
      return input.storage != nullptr && tracked(input).from_gradient;
    });
    Operand original = output;
    original.storage = &storage;
    if (!covers(labels.by_class, output)) return send(op_for(culprit, raw_), 0, {}, {&output, 1});
    storage.taint = std::make_unique<Taint>();
    storage.taint->write(original, labels);
    send(copy, 0, {&original, 1}, {&output, 1});
  }

  const WhynanCall& raw_;
  OperandList input_list_;
  OperandList output_list_;
  std::span<Operand> inputs_;
  std::span<Operand> outputs_;
  std::vector<OriginPtr> taken_;
};

}  // namespace

bool Region::passes(const WhynanCall& call) {
  // A device's results come when the inputs are gone, so there is nothing left to replay.
  if (touches_device(call)) {
    WhynanCall whole = call;
    whole.op = &op_for(kCompiledCallOp, call);
    whynan_api()->after(&whole);
    whynan_api()->unwatched("ops inside compiled code on a GPU, of which only the results are checked",
                            false);
    return true;
  }
  CheckedCall checked(call);
  const auto record_unexplained = [&] { checked.record(checked.labels_from({}), kCompiledCallOp); };
  if (Recorder::instance().weights_are_ruined()) return record_unexplained(), true;
  const bool is_clean = checked.takes_only_masks();
  if (is_clean && cache_.risk() != Risk::kNone && cache_.is_spot_check_due(checked.spot_check_inputs()))
    return false;
  const bool hides_harm = cache_.risk() == Risk::kCommon;
  if (is_clean && !checked.gives_non_finite()) {
    if (hides_harm) ReplayCache::count_as_unwatched();
    return record_unexplained(), true;
  }
  const std::optional<ReplayCache::Outcome> like =
      cache_.stand_in_for(checked.looks(), checked.input_elements());
  if (!like) return false;
  std::vector<Labels> labels;
  for (const Origins& origins : like->origins) labels.push_back({.by_class = origins});
  if (!checked.is_explained_by(labels)) return false;
  checked.record(labels, kCompiledCallOp);
  if (!like->is_plain || hides_harm) ReplayCache::count_as_unwatched();
  return true;
}

bool Region::explains(const WhynanCall& call, const Replay& replay) {
  const CheckedCall checked(call);
  return checked.is_explained_by(checked.labels_from({replay.twins, replay.others, true, true}));
}

void Region::settle(const WhynanCall& call, const Replay& replay) {
  CheckedCall checked(call);
  const bool proves = replay.is_exact && !has_unattributed(replay.twins);
  std::vector<Origins> origins =
      checked.record(checked.labels_from(replay), proves ? kCompiledOp : kCompiledCallOp);
  checked.take_decisions(replay.twins);
  const auto has_only_masks = [](const Origins& one) { return std::ranges::all_of(one, is_mask); };
  const bool is_plain = checked.takes_only_masks() && std::ranges::all_of(origins, has_only_masks);
  if (!replay.has_ended && !checked.takes_only_masks() && cache_.risk() == Risk::kCommon) {
    whynan_api()->unwatched(
        "what a non-finite input did in a compiled call that could not be replayed; run with "
        "TORCH_COMPILE_DISABLE=1",
        true);
  } else if (!replay.has_ended &&
             (!checked.takes_only_masks() || checked.gives_non_finite() || cache_.risk() == Risk::kCommon)) {
    whynan_api()->unwatched("suspect compiled calls that could not be replayed", false);
  }
  cache_.remember(checked.looks(), {std::move(origins), is_plain});
}

}  // namespace whynan
