#include "whynan/lineage/attribution.h"

#include <algorithm>
#include <utility>

#include "whynan/lineage/birth.h"
#include "whynan/lineage/kernel_run.h"
#include "whynan/lineage/operand_values.h"
#include "whynan/lineage/true_values.h"

namespace whynan {
namespace {

using namespace op_flag;

// For each output element, 1 + the index of the source that it comes from, or 0 for a birth.
using Picks = std::vector<uint8_t>;

// Leaves room in a palette for each source to give all three classes.
constexpr size_t kMaxSources = Labels::kMaxOrigins / 3 - 1;
constexpr size_t kMaxReruns = 6;

// Finds which of an op's sources each non-finite element of one output follows from. Where none can give it,
// the op has given birth.
//
// It uses the best evidence that there is: the elements themselves, or reruns for an op that mixes them; a
// device's witnesses; or only the counts of each class. `can_give` and the order of blame hold for all three.
class Attribution {
 public:
  Attribution(const OpCall& call, size_t output, Ledger& ledger, const UnseenOrigin& unseen)
      : call_(call),
        output_(output),
        result_(call.outputs[output]),
        ledger_(ledger),
        unseen_(unseen),
        sources_(call.sources) {
    std::stable_sort(sources_.begin(), sources_.end(), [&](const Source& a, const Source& b) {
      if (blameless(a) != blameless(b)) return blameless(b);
      if (a.is_guess != b.is_guess) return b.is_guess;
      return blamed_before(*a.origin, *b.origin);
    });
  }

  Labels run(bool roughly, const Labels& kept) {
    if (kept.by_class != Labels().by_class) return by_class(kept);
    if (roughly || sources_.empty() || is_plain()) return with_other_masks(by_class());
    if (!result_.is_readable())
      return with_proven_births(call_.witnesses.empty() ? by_alternatives() : by_witness());
    classes_ = classes_of(result_.view, shape());
    const Picks picks = pick();
    return picks.empty() ? by_class() : by_element(picks);
  }

 private:
  [[nodiscard]] ShapeView shape() const { return result_.view.shape; }
  [[nodiscard]] bool blameless(const Source& source) const { return is_blameless(call_.op, *source.origin); }

  [[nodiscard]] bool can_give(const Source& source, ValueClass kind) const {
    const ValueClass from = source.origin->value_class;
    // A complex NaN may have an infinite part.
    if (from == kNan && info(call_.inputs[source.operand].view.dtype).kind == DTypeKind::kComplex)
      return true;
    if (call_.op.is(kMoves) || from == kNan) return from == kind;
    // With no rerun to tell, a mask is taken to be added to what the op mixes, and so to keep its sign.
    if (!result_.is_readable() && blameless(source) && !call_.op.is(kElementwise) && from != kind)
      return false;
    return !blameless(source) || (kind != kNan && !call_.op.is(kLoss));
  }

  // Whether each class of the output has one possible origin, as with a mask on its way to a softmax.
  [[nodiscard]] bool is_plain() const {
    const auto deliberate = [](const Source& source) { return source.origin->is_deliberate_infinity(); };
    const bool only_masks = std::all_of(sources_.begin(), sources_.end(), deliberate);
    const bool one_birth = std::all_of(sources_.begin(), sources_.end(), [&](const Source& source) {
      return source.origin->birth == sources_.front().origin->birth;
    });
    const bool keeps_classes = std::all_of(kBadClasses.begin(), kBadClasses.end(), [&](ValueClass kind) {
      return !holds(result_.health, kind) ||
             std::any_of(sources_.begin(), sources_.end(),
                         [&](const Source& source) { return source.origin->value_class == kind; });
    });
    const bool has_poles =
        call_.op.is(kHasPoles) ||
        (call_.op.is(kDivides) && call_.inputs.size() > static_cast<size_t>(call_.op.divisor) &&
         call_.inputs[call_.op.divisor].storage != nullptr);
    if (only_masks) return keeps_classes && !has_poles;
    // An op that cannot make a NaN of its own.
    return one_birth && keeps_classes && call_.op.is(kMoves | kArithmetic);
  }

  [[nodiscard]] uint8_t likeliest(ValueClass kind) const {
    const auto find = [&](auto fits) { return std::find_if(sources_.begin(), sources_.end(), fits); };
    // A computed value that was seen to go in comes before any guess.
    const bool is_explained = std::ranges::any_of(
        sources_, [&](const Source& s) { return !s.is_guess && !blameless(s) && can_give(s, kind); });
    auto found = find([&](const Source& s) {
      return can_give(s, kind) && s.origin->value_class == kind && !(s.is_guess && is_explained);
    });
    if (found == sources_.end()) found = find([&](const Source& s) { return can_give(s, kind); });
    return found == sources_.end() ? 0 : pick_of(static_cast<size_t>(found - sources_.begin()));
  }

  static uint8_t pick_of(size_t source) {
    return static_cast<uint8_t>(std::min(source, kMaxSources - 1) + 1);
  }

  [[nodiscard]] OriginPtr after_filtering(const Source& source) const {
    const Operand& input = call_.inputs[source.operand];
    if (!source.origin->alternative || !call_.op.is(kMoves) || input.is_readable()) return source.origin;
    const int64_t left = count_of(result_.health, source.origin->value_class);
    const bool has_dropped = left > 0 && left < count_of(summary_of(input), source.origin->value_class);
    return has_dropped
               ? survivor(source.origin, static_cast<double>(left) / static_cast<double>(input.elements()))
               : source.origin;
  }

  [[nodiscard]] OriginPtr carried(const OriginPtr& from, ValueClass kind,
                                  std::vector<double> operands = {}) const {
    if (call_.op.is(kContracts) && call_.moment.phase == Phase::kForward) from->birth->entered_layers = true;
    const bool mixes = !call_.op.is(kElementwise | kMoves) || applies_bad_weight(from);
    return pass_through(from, call_.moment, kind, mixes, std::move(operands));
  }

  // A NaN in data may mark a gap, but one in a weight goes to every sample that the weight is applied to.
  [[nodiscard]] bool applies_bad_weight(const OriginPtr& from) const {
    if (from->value_class != kNan || (call_.op.is(kCasts | kMoves) && !call_.op.is(kLooksUp))) return false;
    return std::ranges::any_of(sources_, [&](const Source& source) {
      const Storage* storage = call_.inputs[source.operand].storage;
      return source.origin == from && storage != nullptr && storage->weight;
    });
  }

  OriginPtr unexplained(ValueClass kind, size_t position) {
    LiveBirth birth = examine_birth(call_, output_, kind, position);
    if (const InnerOp* inner = call_.inside != nullptr ? call_.inside->op_for(kind) : nullptr) {
      const OriginPtr origin = give_birth_inside(*inner, std::move(birth), call_.moment, ledger_);
      return origin->value_class == kind ? origin : carried(origin, kind);
    }
    OriginPtr brought = unseen_ ? unseen_(birth.record) : nullptr;
    if (!brought) return ledger_.give_birth(std::move(birth), call_.moment);
    const Birth& first = brought->birth->record;
    const bool begins_here = first.sequence == call_.moment.sequence && first.site == call_.moment.site;
    return begins_here && brought->value_class == kind ? brought : carried(brought, kind);
  }

  OriginPtr origin_for(uint8_t pick, ValueClass kind, std::optional<size_t> position) {
    const auto locate = [&] { return position ? *position : first_of(result_, kind).value_or(0); };
    if (pick == 0) return unexplained(kind, locate());
    const Source& source = sources_[pick - 1];
    // A scalar argument has its origin in this very op.
    if (call_.inputs[source.operand].storage == nullptr && source.origin->value_class == kind)
      return source.origin;
    std::vector<double> operands;
    if (kind == kNan && source.origin->value_class != kNan && call_.op.is(kElementwise)) {
      const size_t at = locate();
      for (size_t input = 0; input < call_.inputs.size(); ++input) {
        if (const std::optional<double> value = input_at(call_, input, shape(), at))
          operands.push_back(*value);
      }
    }
    return carried(after_filtering(source), kind, std::move(operands));
  }

  Labels by_class(Labels labels = {}) {
    for (const ValueClass kind : kBadClasses) {
      if (holds(result_.health, kind) && !labels.by_class[kind])
        labels.by_class[kind] = origin_for(likeliest(kind), kind, std::nullopt);
    }
    return labels;
  }

  // Masks that meet share one origin, which names them all for a row that they leave empty.
  [[nodiscard]] Labels with_other_masks(Labels labels) const {
    constexpr size_t kMaxOtherMasks = 3;
    OriginPtr& mask = labels.by_class[kNegInf];
    if (!mask || !mask->is_deliberate_infinity()) return labels;
    for (const Source& source : sources_) {
      const uint32_t site = source.origin->birth->record.site;
      if (!source.origin->is_deliberate_infinity() || site == mask->birth->record.site ||
          mask->other_masks.size() >= kMaxOtherMasks || std::ranges::count(mask->other_masks, site) > 0)
        continue;
      auto joined = std::make_shared<Origin>(*mask);
      joined->other_masks.push_back(site);
      mask = std::move(joined);
    }
    return labels;
  }

  Labels by_element(const Picks& picks) {
    Labels labels;
    labels.slots.resize(picks.size());
    std::array<std::array<uint8_t, 3>, kMaxSources + 1> slots{};
    bool mixed = false;
    for (size_t position = 0; position < picks.size(); ++position) {
      const ValueClass kind = classes_[position];
      if (kind == kFinite) continue;
      uint8_t& slot = slots[picks[position]][kind];
      if (slot == 0) {
        const OriginPtr origin = origin_for(picks[position], kind, position);
        slot = labels.slot_for(origin);
        mixed = mixed || labels.by_class[kind];
        labels.by_class[kind] = origin;
      }
      labels.slots[position] = slot;
    }
    return mixed ? labels : Labels{.by_class = labels.by_class};
  }

  // Each witness speaks for all the elements with its pattern.
  Labels by_witness() {
    Labels labels;
    std::array<std::array<bool, 3>, kMaxSources + 1> is_known{};
    for (const Witness& witness : call_.witnesses) {
      const ValueClass kind = class_of(witness.result);
      if (kind == kFinite) continue;
      const uint8_t pick = pick_at(witness.position, kind);
      if (!std::exchange(is_known[pick][kind], true))
        labels.by_class[kind] = either(labels.by_class[kind], origin_for(pick, kind, witness.position));
    }
    return by_class(std::move(labels));
  }

  // An elementwise op that leaves more non-finite elements than it was given has made some of them.
  Labels with_proven_births(Labels labels) {
    if (!call_.op.is(kElementwise) || call_.op.is(kMoves)) return labels;
    std::array<double, 3> gained{};  // a damaged dump's counts may overflow an integer
    for (const ValueClass kind : kBadClasses)
      gained[kind] = static_cast<double>(count_of(result_.health, kind));
    for (const Source& source : sources_) {
      const Operand& input = call_.inputs[source.operand];
      const Health health = summary_of(input);
      if (source.is_guess || !health.knows(Health::kNonFiniteCounts) || input.elements() == 0) return labels;
      const ValueClass kind = source.origin->value_class;
      const int64_t copies = std::max<int64_t>(result_.elements() / input.elements(), 1);
      gained[kind] -= static_cast<double>(count_of(health, kind)) * static_cast<double>(copies);
    }
    if (gained[kNan] + gained[kPosInf] + gained[kNegInf] <= 0) return labels;
    for (const ValueClass kind : kBadClasses) {
      OriginPtr& kept = labels.by_class[kind];
      if (gained[kind] > 0 && kept->birth->record.sequence != call_.moment.sequence)
        kept = either(kept, origin_for(0, kind, std::nullopt));
    }
    return labels;
  }

  // With no element to go by, each class may come from any source that has it.
  Labels by_alternatives() {
    Labels labels = by_class();
    for (size_t index = 0; index < std::min(sources_.size(), kMaxSources); ++index) {
      const Origin& from = *sources_[index].origin;
      OriginPtr& kept = labels.by_class[from.value_class];
      if (kept && kept->birth != from.birth && !sources_[index].is_guess &&
          can_give(sources_[index], from.value_class))
        kept = either(kept, origin_for(pick_of(index), from.value_class, std::nullopt));
    }
    return labels;
  }

  [[nodiscard]] uint8_t pick_at(size_t position, ValueClass kind) const {
    const auto value = [&](size_t input) { return input_at(call_, input, shape(), position); };
    const std::optional<double> condition = selects() ? value(condition_input()) : std::nullopt;
    uint8_t best = 0;
    for (size_t index = 0; index < sources_.size(); ++index) {
      const Source& source = sources_[index];
      // An input that the op overwrote may have held it anywhere.
      const ValueClass held = source.origin->value_class;
      const bool is_here = class_of(value(source.operand).value_or(value_of(held))) == held;
      if (!is_here || (condition && !is_taken(source.operand, *condition))) continue;
      if (can_give(source, kind) && is_better(pick_of(index), best, kind)) best = pick_of(index);
    }
    return best;
  }

  // where(condition, a, b), or masked_fill(b, condition, a).
  [[nodiscard]] bool selects() const { return call_.op.is(kSelects) && call_.inputs.size() == 3; }
  [[nodiscard]] size_t condition_input() const { return is_inexact(call_.inputs[0].view.dtype) ? 1 : 0; }
  [[nodiscard]] bool is_taken(size_t operand, double condition) const {
    return (condition != 0) == (operand == condition_input() + 1);
  }

  // Whether each element takes the given operand. Empty if all may.
  [[nodiscard]] std::vector<bool> selection(size_t operand) const {
    if (!selects()) return {};
    const TensorView& condition = call_.inputs[condition_input()].view;
    std::vector<bool> taken(classes_.size());
    walk(condition, shape(), [&](size_t position, int64_t offset) {
      taken[position] = is_taken(operand, load_at(condition, offset));
      return true;
    });
    return taken;
  }

  [[nodiscard]] bool is_better(uint8_t pick, uint8_t current, ValueClass kind) const {
    if (current == 0) return true;
    // A maximum or a logaddexp drops a mask, and gives the other operand.
    if (!call_.op.is(kArithmetic | kDivides)) return pick < current;
    // Where a mask gives this very infinity, it would have done so whatever it met.
    const auto is_same_mask = [&](uint8_t p) {
      return blameless(sources_[p - 1]) && sources_[p - 1].origin->value_class == kind;
    };
    return is_same_mask(pick) != is_same_mask(current) ? is_same_mask(pick) : pick < current;
  }

  [[nodiscard]] Picks pick() const {
    if (call_.op.is(kElementwise)) return pick_by_element();
    const bool keeps_places = call_.op.is(kNormalisesRow) && call_.op.is(kKeepsMasks) &&
                              std::ranges::equal(call_.inputs[0].view.shape, shape());
    if (!keeps_places) return pick_by_rerun();
    // A rerun cannot tell one mask from another, but log_softmax leaves each -inf where it was.
    Picks in_place = pick_by_element();
    if (!result_.health.has_nan || in_place.empty()) return in_place;
    Picks picks = pick_by_rerun();
    for (size_t position = 0; position < picks.size(); ++position) {
      if (classes_[position] == kNegInf) picks[position] = in_place[position];
    }
    return picks;
  }

  [[nodiscard]] Picks pick_by_element() const {
    Picks picks(classes_.size());
    for (size_t operand = 0; operand < call_.inputs.size(); ++operand) {
      const auto is_here = [&](const Source& source) { return source.operand == operand; };
      const auto any = std::find_if(sources_.begin(), sources_.end(), is_here);
      if (any == sources_.end()) continue;
      const Operand& input = call_.inputs[operand];
      if (input.lost) return {};
      const std::vector<ValueClass> from = classes_of(input.view, shape());
      const std::vector<bool> taken = selection(operand);
      auto source = any;
      walk(input.view, shape(), [&](size_t position, int64_t offset) {
        const ValueClass kind = classes_[position];
        if (kind == kFinite || from[position] == kFinite || (!taken.empty() && !taken[position])) return true;
        if (input.storage != nullptr) {
          const OriginPtr& origin = input.storage->taint->origin_at(input, offset, from[position]);
          const auto matches = [&](const Source& s) { return is_here(s) && s.origin == origin; };
          if (!matches(*source)) source = std::find_if(sources_.begin(), sources_.end(), matches);
          if (source == sources_.end()) source = any;
        }
        const uint8_t pick = pick_of(static_cast<size_t>(source - sources_.begin()));
        if (can_give(*source, kind) && is_better(pick, picks[position], kind)) picks[position] = pick;
        return true;
      });
    }
    return picks;
  }

  // Runs the op with the masks and one birth at a time, and sees which elements stay non-finite.
  [[nodiscard]] Picks pick_by_rerun() const {
    const auto keeping = [&](const LiveBirth* kept) {
      return rerun_with(call_, output_, [&](const Operand&, int64_t, const Origin& origin) {
        return origin.birth.get() == kept || is_blameless(call_.op, origin) ? value_of(origin.value_class)
                                                                            : 1.0;
      });
    };
    const std::vector<double> baseline = keeping(nullptr);
    if (baseline.empty()) return {};
    Picks picks(classes_.size());
    std::vector<const LiveBirth*> tried;
    uint8_t untried = 0;
    for (size_t index = 0; index < sources_.size() && untried == 0; ++index) {
      const LiveBirth* birth = sources_[index].origin->birth.get();
      if (blameless(sources_[index]) || std::find(tried.begin(), tried.end(), birth) != tried.end()) continue;
      const std::vector<double> reached = tried.size() < kMaxReruns ? keeping(birth) : std::vector<double>{};
      if (reached.empty()) untried = pick_of(index);
      tried.push_back(birth);
      for (size_t position = 0; position < reached.size(); ++position) {
        const bool is_new = class_of(reached[position]) != class_of(baseline[position]);
        if (picks[position] == 0 && is_new && !std::isfinite(reached[position]))
          picks[position] = pick_of(index);
      }
    }
    for (size_t position = 0; position < picks.size(); ++position) {
      if (picks[position] != 0 || classes_[position] == kFinite) continue;
      picks[position] =
          class_of(baseline[position]) == classes_[position] ? kept_source(classes_[position]) : untried;
    }
    return picks;
  }

  // The source of a value that is there with every computed input taken away: a mask, a literal, or none.
  [[nodiscard]] uint8_t kept_source(ValueClass kind) const {
    for (size_t index = 0; index < sources_.size(); ++index) {
      const Source& source = sources_[index];
      const bool kept = blameless(source) || call_.inputs[source.operand].storage == nullptr;
      if (kept && can_give(source, kind)) return pick_of(index);
    }
    return 0;
  }

  const OpCall& call_;
  size_t output_;
  const Operand& result_;
  Ledger& ledger_;
  const UnseenOrigin& unseen_;
  std::vector<Source> sources_;  // in the order of blame
  std::vector<ValueClass> classes_;
};

}  // namespace

Labels attribute(const OpCall& call, size_t output, Ledger& ledger, bool roughly, const UnseenOrigin& unseen,
                 const Labels& kept) {
  return Attribution(call, output, ledger, unseen).run(roughly, kept);
}

}  // namespace whynan
