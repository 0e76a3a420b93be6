#include "whynan/analysis/diff/flow.h"

#include <algorithm>
#include <cmath>

#include "whynan/analysis/diff/rounding.h"
#include "whynan/analysis/event_walk.h"
#include "whynan/base/thresholds.h"

namespace whynan::diff {
namespace {

using namespace op_flag;

constexpr size_t kMaxPartings = 256;
// After so many matrix products that agree, a lead explains nothing.
constexpr int kPatience = 2;
constexpr double kBlurred = 0.5;

// What one run knows of a storage.
struct Value {
  Output output;      // its last write
  uint64_t twin = 0;  // the same in its counterpart; 0 if it has none
  Noise noise;
  LeadPtr lead;
  bool is_direct = true;  // no op has mixed the lead with other values
  int agreements = 0;
  std::shared_ptr<Parting> dormant;
  bool differs = false;

  // Where it came in from outside the runtime, if it has at most been copied since.
  [[nodiscard]] const Spot* entrance() const {
    return lead && lead->kind == Lead::kOutside && is_direct ? lead->op.spot : nullptr;
  }
};
using Values = std::vector<Value>;

bool ranks_below(const LeadPtr& one, const LeadPtr& other) {
  // An op that is added to a line makes all the others on it look edited.
  if (one && other && std::min(one->kind, other->kind) == Lead::kEdited && one->kind != other->kind &&
      share_user_line(*one->op.spot, *other->op.spot))
    return other->kind == Lead::kAlone;
  const auto rank = [](const Lead& lead) {
    return std::tuple(std::min(lead.kind, Lead::kEdited), lead.reads_shared, lead.op.position);
  };
  return other && (!one || rank(*one) < rank(*other));
}

LeadPtr lead_to(Lead::Kind kind, const RanOp& op, size_t side, bool reads_shared = true) {
  return std::make_shared<Lead>(Lead{kind, op, side, reads_shared});
}

// What an op's outputs take over from its inputs.
Value inherit(const Values& inputs) {
  Value result;
  for (const Value& input : inputs) {
    result.noise.add(input.noise);
    result.differs = result.differs || input.differs;
    if (!result.dormant) result.dormant = input.dormant;
    const bool is_nearer = input.lead && result.lead && !input.lead->is_change() &&
                           !result.lead->is_change() && input.is_direct != result.is_direct;
    if (is_nearer ? !input.is_direct : !ranks_below(result.lead, input.lead)) continue;
    result.lead = input.lead;
    result.is_direct = input.is_direct;
    result.agreements = input.agreements;
  }
  return result;
}

bool is_copy(const RanOp& op) {
  return op.spot->traits.is(kCasts) || op.spot->op() == "clone" || op.spot->op() == "identity";
}

class Flow final : public AlignedOps {
 public:
  explicit Flow(const FlowOptions& options) : options_(options) {}

  Comparison result;

  void alone(size_t side, const RanOp& op) override {
    const Values inputs = read(side, op);
    const OpTraits& traits = op.spot->traits;
    Value value = inherit(inputs);
    const bool keeps_value = is_copy(op) && inputs.size() == 1 && op.event.outputs.size() == 1 &&
                             (is_inexact(op.event.outputs[0].dtype) || !is_inexact(inputs[0].output.dtype));
    if (traits.is(kAllocates)) {
      value = {};
    } else if (traits.is(kIntroduces) || op.spot->loads()) {
      value.lead = lead_to(Lead::kOutside, op, side);
      value.is_direct = true;
    } else if (keeps_value) {
      value.twin = inputs[0].twin;
      value.noise.is_exact =
          value.noise.is_exact && rounding_of(op.event.outputs[0].dtype) <= rounding_of(value.noise.coarsest);
      // A cast that overflows is to blame for what follows.
      const Health& health = op.event.outputs[0].health;
      if (health.has_pos_inf && !inputs[0].output.health.has_pos_inf)
        value.lead = lead_to(Lead::kAlone, op, side);
    } else {
      count_alone(side, op);
      const bool reads_shared =
          std::any_of(inputs.begin(), inputs.end(), [](const Value& input) { return input.twin != 0; });
      const bool continues = value.lead && value.lead->kind == Lead::kAlone && value.agreements == 0 &&
                             (value.lead->reads_shared ? value.is_direct : !reads_shared);
      const bool is_shuffled = op.spot->is_derivative() && !value.noise.is_exact;
      if (!continues && !is_shuffled) value.lead = lead_to(Lead::kAlone, op, side, reads_shared);
      value.agreements = 0;
      value.is_direct = true;
      value.noise.is_exact = value.noise.is_exact && !may_round(op);
    }
    for (const Output& output : op.event.outputs) {
      Value written = value;
      if (!keeps_value) written.noise.magnitude = largest_of(output.health).value_or(0);
      write(side, output, std::move(written));
    }
  }

  void paired(const RanOp& a, const RanOp& b) override {
    const std::array<Values, 2> inputs{read(0, a), read(1, b)};
    // One may be autocast's, and the other the program's own.
    if (a.spot->op() == "cast" && inputs[0].size() == 1 && inputs[1].size() == 1 &&
        inputs[0][0].twin != inputs[1][0].twin)
      return alone(0, a), alone(1, b);
    ++result.pairs;
    result.trailing = {};
    const size_t count = std::min(a.event.outputs.size(), b.event.outputs.size());
    bool is_compared = false;
    bool is_hashed = true;
    bool is_blurred = false;
    for (size_t index = 0; index < count; ++index) {
      Pair pair{{&a, &b}, inputs, {&a.event.outputs[index], &b.event.outputs[index]}};
      compare(pair);
      if (index == 0) follow_results(pair);
      is_compared = is_compared || pair.distance.kind != Distance::kUnknown;
      is_hashed = is_hashed && pair.distance.has_hashes;
      is_blurred = is_blurred ||
                   (pair.tolerance >= kBlurred && !options_.tolerance.relative && !pair.values[1].differs);
      for (const size_t side : {0, 1}) write(side, *pair.outputs[side], std::move(pair.values[side]));
    }
    for (const size_t side : {0, 1}) {
      const std::vector<Output>& outputs = (side == 0 ? a : b).event.outputs;
      for (size_t index = count; index < outputs.size(); ++index)
        write(side, outputs[index], inherit(inputs[side]));
    }
    result.compared += is_compared ? 1 : 0;
    result.hashed += is_compared && is_hashed ? 1 : 0;
    result.blurred += is_compared && is_blurred ? 1 : 0;
  }

 private:
  // One output of two paired ops.
  struct Pair {
    std::array<const RanOp*, 2> ops;
    const std::array<Values, 2>& inputs;
    std::array<const Output*, 2> outputs;
    std::array<Value, 2> values{inherit(inputs[0]), inherit(inputs[1])};
    Noise noise;
    Distance distance;
    double tolerance = 0;
    bool is_excused = false;

    [[nodiscard]] const Spot& spot() const { return *ops[1]->spot; }
    [[nodiscard]] bool is_edited() const { return diff::is_edited(*ops[0]->spot, spot()); }
    [[nodiscard]] bool is_rewired() const {
      return !std::equal(inputs[0].begin(), inputs[0].end(), inputs[1].begin(), inputs[1].end(),
                         [](const Value& a, const Value& b) { return a.twin == b.twin; });
    }
    // Nothing but rounding is known to set the two apart.
    [[nodiscard]] bool only_rounds() const { return !noise.is_exact && !is_edited() && !follows_change(); }
    [[nodiscard]] bool follows_change() const {
      return std::any_of(values.begin(), values.end(),
                         [](const Value& value) { return value.lead && value.lead->kind >= Lead::kEdited; });
    }
  };

  Values read(size_t side, const RanOp& op) {
    const OpTraits& traits = op.spot->traits;
    const std::vector<Output>& outputs = op.event.outputs;
    Values inputs;
    for (const ValueId& id : op.event.inputs) {
      const Value* known = values_[side].find(id);
      const bool is_first = &id == op.event.inputs.data();
      const bool is_target = !outputs.empty() && outputs[0].value.storage == id.storage;
      if (is_first && traits.is(kTemplate)) continue;
      const bool is_whole = known == nullptr || !is_target || !known->output.health.knows(Health::kCount) ||
                            known->output.health.count <= outputs[0].health.count;
      const bool is_only_shape =
          op.spot->op() == "bernoulli" && !is_target && known != nullptr && known->output.health.known == 0;
      if (is_first && ((traits.is(kOverwrites) && is_target && is_whole) || is_only_shape)) {
        if (known != nullptr && known->dormant) known->dormant->was_overwritten = true;
        continue;
      }
      Value& input = inputs.emplace_back(known != nullptr ? *known : Value{.lead = unseen_});
      if (!input.dormant) continue;
      input.dormant->was_read = input.dormant->was_read || !is_target;
      if (!op.spot->stack.name.empty() || traits.is(kContracts | kLoss)) input.dormant->is_dormant = false;
    }
    return inputs;
  }

  void write(size_t side, const Output& output, Value value) {
    value.output = output;
    value.noise.coarsest = coarser(value.noise.coarsest, output.dtype);
    values_[side].set(output.value, std::move(value));
  }

  void count_alone(size_t side, const RanOp& op) {
    if (result.alone[side]++ == 0) result.first_alone[side] = op;
    if (result.trailing[side]++ == 0) result.first_trailing[side] = op;
  }

  void compare(Pair& pair) {
    const Output& a = *pair.outputs[0];
    const Output& b = *pair.outputs[1];
    Noise& noise = pair.noise = pair.values[0].noise;
    noise.add(pair.values[1].noise);
    noise.is_exact = noise.is_exact && a.dtype == b.dtype &&
                     pair.values[0].noise.coarsest == pair.values[1].noise.coarsest;
    noise.coarsest = coarser(noise.coarsest, coarser(a.dtype, b.dtype));
    // Adam divides by a gradient's size, so one that is only noise moves its weight a whole step either way.
    const bool is_erratic = pair.spot().site.phase == Phase::kOptimizer && pair.only_rounds();
    pair.distance = is_erratic ? distance(only_largest(a), only_largest(b), noise.coarsest)
                               : distance(a, b, noise.is_exact ? a.dtype : noise.coarsest);
    const auto [entry, is_new] = result.sites.try_emplace(&pair.spot(), SiteTally{pair.ops[1]->position});
    SiteTally& site = entry->second;

    std::vector<Operand> operands;
    for (const Value& input : pair.inputs[1]) operands.push_back({input.noise, input.output.health.count});
    const Allowance allowed = allow(*pair.ops[1], b, operands, noise, pair.distance, site.drift);
    const double sudden = pair.only_rounds() ? sudden_error(*pair.ops[1], noise.coarsest) : 0;
    pair.tolerance = options_.tolerance.relative.value_or(std::max(allowed.tolerance, sudden));
    const bool is_scaled = options_.skips_gradients && pair.spot().site.phase == Phase::kBackward;
    // Casts change the order in which gradients are computed and summed, so such a pair may be no pair.
    const bool is_shuffled = pair.spot().site.phase != Phase::kForward && pair.only_rounds() &&
                             pair.is_rewired() && pair.distance.kind != Distance::kNonFinite &&
                             exceeds(pair, pair.distance, pair.tolerance);
    pair.is_excused = is_scaled || is_shuffled;
    if (pair.is_excused) pair.distance = {};
    const bool is_downstream = pair.values[0].differs || pair.values[1].differs ||
                               (pair.values[1].dormant && pair.distance.kind != Distance::kIdentical);
    const bool differs = exceeds(pair, pair.distance, pair.tolerance);
    if (is_new || (differs && !site.parts && !site.follows) ||
        (!site.parts && pair.distance.relative > site.distance.relative)) {
      site.worst = b;
      site.step = pair.ops[1]->event.step;
      site.distance = pair.distance;
    }
    if (is_downstream) {
      site.follows = site.follows || differs;
    } else {
      judge(pair, differs, site);
    }

    ++twins_;
    for (Value& value : pair.values) {
      if (pair.distance.kind == Distance::kIdentical && pair.distance.magnitude > 0) value.lead = nullptr;
      value.twin = twins_;
      value.noise = {noise.coarsest, pair.is_excused ? 1 : allowed.drift,
                     pair.distance.is_masked ? noise.magnitude : pair.distance.magnitude,
                     noise.is_exact && pair.distance.is_equal() && !is_scaled};
    }
  }

  // Each op's tolerance grows with the difference in its inputs, so small steps can add up to any distance.
  void follow_results(const Pair& pair) {
    const Distance& apart = pair.distance;
    if (pair.spot().site.phase != Phase::kForward) {
      if (!loss_ || pair.spot().site.phase != Phase::kBackward) return;
      if (!first_loss_) first_loss_ = loss_->magnitude;
      result.last_loss = std::move(loss_->parting);
      loss_.reset();
      return;
    }
    if (!is_inexact(pair.outputs[1]->dtype) || apart.kind == Distance::kUnknown) return;
    const bool is_number = pair.outputs[1]->health.count == 1;
    const double least = is_number ? first_loss_.value_or(0) * threshold::kConvergedLoss : 0;
    const bool is_far = apart.kind == Distance::kApart && apart.absolute > least &&
                        exceeds(pair, apart, options_.tolerance.relative.value_or(threshold::kFarApart));
    result.last_result = is_far ? parting_of(pair) : nullptr;
    // The loss is the last single number before the backward pass, but for the 1 that begins that.
    if (!is_number || pair.inputs[1].empty()) return;
    // A metric may follow the loss.
    const bool is_loss_op = pair.spot().traits.is(kLoss);
    if (is_loss_op || !loss_ || !loss_->is_loss_op || !loss_->parting)
      loss_ = Loss{apart.magnitude, is_loss_op, result.last_result};
  }

  [[nodiscard]] bool exceeds(const Pair& pair, const Distance& distance, double tolerance) const {
    if (distance.kind >= Distance::kShape) return true;
    if (distance.kind == Distance::kReordered) {
      if (options_.tolerance.relative == 0.0 && options_.tolerance.absolute == 0) return true;
      return pair.noise.is_exact && (!may_round(*pair.ops[1]) || pair.follows_change() ||
                                     (pair.is_edited() && pair.ops[0]->spot->op() == pair.spot().op()));
    }
    const double flushed = pair.noise.is_exact ? 0 : flush_limit(pair.noise.coarsest);
    return distance.relative > tolerance && distance.absolute > options_.tolerance.absolute + flushed;
  }

  static std::shared_ptr<Parting> parting_of(const Pair& pair) {
    Parting parting{{*pair.ops[0], *pair.ops[1]},
                    {*pair.outputs[0], *pair.outputs[1]},
                    pair.distance,
                    pair.tolerance,
                    {pair.values[0].lead, pair.values[1].lead}};
    parting.is_direct = pair.values[1].is_direct;
    parting.is_rewired = pair.is_rewired();
    return std::make_shared<Parting>(std::move(parting));
  }

  // Inputs that no pair of ops wrote. An op may dilute their difference until rounding hides it.
  std::shared_ptr<Parting> parting_in_inputs(const Pair& pair) const {
    if (pair.is_edited() || pair.is_excused || pair.inputs[0].size() != pair.inputs[1].size()) return nullptr;
    for (size_t index = 0; index < pair.inputs[0].size(); ++index) {
      const Value& a = pair.inputs[0][index];
      const Value& b = pair.inputs[1][index];
      if (a.twin != 0 && b.twin != 0) continue;
      const bool are_outside = a.entrance() != nullptr && b.entrance() != nullptr;
      const bool are_loaded = are_outside && a.entrance()->loads() && b.entrance()->loads();
      Noise noise = a.noise;
      noise.add(b.noise);
      const bool is_forward = pair.spot().site.phase == Phase::kForward;
      if (!are_outside && !(is_forward && is_narrow(noise.coarsest))) continue;
      const Distance apart = distance(a.output, b.output, noise.coarsest);
      const double tolerance = options_.tolerance.relative.value_or(
          are_outside ? rounding_of(noise.coarsest) : plain_tolerance(*pair.ops[1], noise));
      if (apart.kind == Distance::kShape || (!are_loaded && pair.distance.is_equal())) continue;
      if (!exceeds(pair, apart, tolerance) && !(are_outside && apart.kind == Distance::kReordered)) continue;
      std::shared_ptr<Parting> parting = parting_of(pair);
      parting->values = {a.output, b.output};
      parting->leads = {a.lead, b.lead};
      parting->distance = apart;
      parting->tolerance = tolerance;
      parting->is_input = parting->is_direct = true;
      return parting;
    }
    return nullptr;
  }

  // The inputs agree.
  void judge(Pair& pair, bool differs, SiteTally& site) {
    const bool is_choice = pair.only_rounds() && !is_inexact(pair.outputs[1]->dtype);
    std::shared_ptr<Parting> parting = parting_in_inputs(pair);
    if (!parting && differs && !is_choice) parting = parting_of(pair);
    if (!parting) return agree(pair, site);
    parting->is_dormant = pair.spot().is_random && pair.spot().stack.name.empty();
    for (Value& value : pair.values) {
      value.differs = !parting->is_dormant;
      value.dormant = parting->is_dormant ? parting : nullptr;
    }
    // Each layer's first weights are drawn at one site, and any of them may be the one that is kept.
    const bool is_news = !std::exchange(site.parts, true) || parting->is_dormant;
    if (parting->is_dormant ? ++dormant_ <= kMaxPartings * 16 : is_news && ++awake_ <= kMaxPartings)
      result.partings.push_back(std::move(parting));
  }

  void agree(Pair& pair, SiteTally& site) {
    const Distance& distance = pair.distance;
    const Spot& spot = pair.spot();
    if (!distance.is_equal()) {
      if (!result.first_inexact) result.first_inexact = parting_of(pair);
      result.coarsest = coarser(result.coarsest, pair.noise.coarsest);
    }
    const bool is_float = is_inexact(pair.outputs[1]->dtype);
    if (is_float) site.drift = std::max(site.drift, distance.relative);
    std::optional<Lead::Kind> kind;
    if (spot.traits.is(kExchanges)) {
      kind = Lead::kReceived;
    } else if (pair.is_edited()) {
      kind = Lead::kEdited;
    } else if (distance.kind == Distance::kReordered && pair.noise.is_exact) {
      kind = Lead::kReordered;
    } else if (!is_float && !pair.noise.is_exact) {
      kind = Lead::kDecision;
    } else if (spot.is_random && (!is_float || distance.magnitude == 1)) {
      kind = Lead::kDraw;
    } else if (!is_float && !pair.values[1].lead) {
      kind = Lead::kIntegers;
    }
    for (const size_t side : {0, 1}) {
      Value& value = pair.values[side];
      if (kind && distance.kind != Distance::kIdentical) {
        const LeadPtr lead = lead_to(*kind, *pair.ops[side], side);
        if (ranks_below(lead, value.lead)) continue;
        value.lead = lead;
        value.is_direct = true;
        value.agreements = 0;
        continue;
      }
      if (!value.lead) continue;
      const bool is_measured = is_float && distance.kind != Distance::kUnknown;
      if (is_measured && (value.lead->kind != Lead::kDraw || pair.inputs[side].size() > 1))
        value.is_direct = false;
      // Summaries are blind to a new order, however often they agree.
      const bool reorders = value.lead->kind == Lead::kReordered ||
                            (value.lead->kind == Lead::kAlone && value.lead->op.spot->traits.is(kMoves));
      if (spot.traits.is(kContracts) && !reorders && ++value.agreements >= kPatience) value.lead = nullptr;
    }
  }

  struct Loss {
    double magnitude = 0;
    bool is_loss_op = false;
    std::shared_ptr<Parting> parting;  // if the two are far apart
  };

  const FlowOptions& options_;
  std::optional<Loss> loss_;
  std::optional<double> first_loss_;
  std::array<RecentValues<Value>, 2> values_;
  const LeadPtr unseen_ = std::make_shared<Lead>();
  uint64_t twins_ = 0;
  size_t dormant_ = 0;
  size_t awake_ = 0;
};

}  // namespace

Comparison compare_processes(Side& a, Side& b, const FlowOptions& options) {
  Flow flow(options);
  align(a, b, options.skips_first_step, flow);
  return std::move(flow.result);
}

}  // namespace whynan::diff
