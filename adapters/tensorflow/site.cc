#include "site.h"

#include <cfloat>
#include <cmath>
#include <set>

#include "whynan/base/words.h"
#include "whynan/formats/import/tf_ops.h"
#include "whynan/lineage/intent.h"

namespace whynan::tf_adapter {
namespace {

using namespace op_flag;
using tfdbg::TfOp;

OpType::Kind kind_of(const TfOp& op) {
  switch (op.kind) {
    case TfOp::kComputes:
      if (op.name.ends_with("_dataset")) return OpType::kFillsPipeline;
      return is_one_of(op.name, {"reshape", "squeeze", "expand_dims", "loop_cond", "control_trigger"})
                 ? OpType::kIgnored
                 : OpType::kComputes;
    case TfOp::kDescribes:
      return op.traits.is(kTests | kCompares) || op.name.starts_with("logical_") ||
                     is_one_of(op.name, {"zeros_like", "ones_like", "all", "any", "nonzero"})
                 ? OpType::kComputes
                 : OpType::kIgnored;
    case TfOp::kConstant:
      return OpType::kConstant;
    case TfOp::kFeeds:
      return op.name == "arg" ? OpType::kIgnored : OpType::kArrives;
    case TfOp::kStores:
      return OpType::kStores;
    case TfOp::kReadsVariable:
      return op.name == "variable" ? OpType::kIgnored : OpType::kReads;
    case TfOp::kAssigns:
    case TfOp::kUpdates:
      return OpType::kWrites;
    case TfOp::kAsserts:
      return OpType::kAsserts;
    case TfOp::kCalls:
      return OpType::kCalls;
    default:
      return OpType::kIgnored;
  }
}

OpType describe_op(std::string_view name) {
  const TfOp op = tfdbg::tf_op(name);
  Recorder& recorder = Recorder::instance();
  OpType type{kind_of(op), &recorder.define_op(op.name, false), op.kind != TfOp::kDescribes};
  if (op.name == "string_format") type.op = &recorder.define_op("print", false, "item");
  type.gives_variance = op.name == "fused_batch_norm" || op.name == "fused_batch_norm_ex";
  if (type.kind != OpType::kWrites) return type;
  if (const size_t apply = op.name.find("apply_"); apply != std::string::npos) {
    type.arithmetic = OpType::kOptimizes;
    type.op = &recorder.define_op(op.name.substr(apply), false);
  } else if (mentions(op.name, {"add", "sub"})) {
    // The old value is gone, so this is not followed element by element.
    type.arithmetic = OpType::kAdds;
    type.op = &recorder.define_op(op.kind == TfOp::kUpdates ? "sub" : "add", false, "sum");
  } else if (op.name.ends_with("scatter_mul") || op.name.ends_with("scatter_div")) {
    type.arithmetic = OpType::kScales;
    type.op = &recorder.define_op(op.name.substr(op.name.find("scatter_")), false);
  }
  return type;
}

// Whether a rule of blame may excuse the value for how it was born.
bool may_be_meant(const Origin& origin) {
  return origin.birth->silenced || origin.is_marker() || origin.is_deliberate_infinity() ||
         (origin.value_class == kNegInf && origin.kind() == BirthKind::kPole);
}

constexpr const char* kMixedOrigins =
    "a non-finite value in a TensorFlow tensor list, variable or pipeline that held both intended and "
    "computed "
    "ones; run it with tf.config.run_functions_eagerly(True), or in tf.data's debug mode";

// Lists, variables and pipelines copy what they are given. What comes out with no origin takes the last one
// that went in.
class Container {
 public:
  void put(std::span<Value> values) {
    for (Value& value : values) {
      Values::instance().identify(value);
      const Values::Origins origins = Values::instance().origins_of(value);
      const std::lock_guard lock(mutex_);
      for (const ValueClass kind : kBadClasses) {
        if (!origins[kind]) continue;
        last_[kind] = origins[kind];
        has_held_unmeant_[kind] |= !may_be_meant(*origins[kind]);
      }
    }
  }

  // False for a non-finite value that nothing explains.
  bool take(Value& value) {
    Values::instance().identify(value);
    if (value.has_origins() || value.storage->scanned) return true;
    std::unique_lock lock(mutex_);
    const Values::Origins origins = last_;
    const std::array has_held_unmeant = has_held_unmeant_;
    lock.unlock();
    if (!Values::instance().inherit(value, origins)) return false;
    // The guess must not excuse a value that may be the other one.
    const Values::Origins taken = Values::instance().origins_of(value);
    if (std::ranges::any_of(kBadClasses, [&](ValueClass kind) {
          return has_held_unmeant[kind] && taken[kind] && may_be_meant(*taken[kind]);
        }))
      Recorder::instance().unwatched(kMixedOrigins, true);
    return true;
  }

  void clear() {
    const std::lock_guard lock(mutex_);
    last_ = {};
    has_held_unmeant_ = {};
  }

 private:
  std::mutex mutex_;
  Values::Origins last_;
  std::array<bool, kBadClasses.size()> has_held_unmeant_{};
};

struct Containers {
  Container lists, variables, pipelines;
};

Containers& containers() {
  static auto* const all = new Containers;  // an executor may outlive the statics
  return *all;
}

void follow_constant(const Place& place, Value& value) {
  Values& values = Values::instance();
  values.identify(value);
  if (value.has_origins()) return;
  // The optimiser has folded an op into it.
  if (place.op->traits.is(kHasPoles | kDivides | kExponential)) return values.observe(place, {}, {&value, 1});
  values.introduce(place.stack, value);
}

void judge_variance(const Place& place, Value& variance) {
  const OriginPtr origin = Values::instance().origins_of(variance)[kPosInf];
  if (origin && origin->is_overflowed_infinity())
    Values::instance().judge(SinkKind::kWrongZero, place.stack, place.op->name, {&variance, 1});
}

// Spares most calls the recorder's lock.
std::atomic<bool> has_reported_write = false;

void report_write(const OpSite& site, std::span<Value> inputs) {
  const Variable& variable = site.variable;
  const bool reads_gradient = site.place.reads_gradient.value_or(false);
  if (variable.use == Variable::kOther && !reads_gradient) return;
  Recorder::instance().with_training([&](TrainingTracker& training) {
    if (reads_gradient) training.gradient_taken();
    if (variable.use == Variable::kParameter) training.parameter_written(site.order);
    if (variable.use == Variable::kStepCounter)
      training.optimizer_stepped(variable.optimizer, site.counts_late);
    if (variable.use == Variable::kLoweredScale && !inputs.empty())
      training.scaler_skipped_optimizer(2 * load_at(inputs[0].view, 0), site.counts_late);
  });
  has_reported_write = true;
  if (variable.counts_steps() && !site.counts_late) Values::instance().next_step();
}

std::atomic<bool> has_unjudged_overflow = false;

void judge_write(const Variable& variable, const Place& place, Value& written) {
  Values& values = Values::instance();
  if (variable.sink)
    return values.judge(*variable.sink, place.stack, "assign", {&written, 1}, {&variable.name, 1});
  for (const OriginPtr& origin : values.origins_of(written)) {
    if (origin && origin->is_overflowed_infinity() && intent_of(*origin) != Intent::kComputedMask)
      has_unjudged_overflow = true;
  }
}

void follow_write(const OpSite& site, const Place& place, std::span<Value> inputs, std::span<Value> outputs) {
  Values& values = Values::instance();
  Container& variables = containers().variables;
  if (!outputs.empty()) {
    bool is_given = false;
    for (Value& input : inputs) {
      values.identify(input, values.holds_origins());
      is_given = is_given || input.has_origins();
    }
    for (Value& output : outputs) {
      if (is_given || !variables.take(output)) values.observe(place, inputs, {&output, 1});
    }
  }
  if (values.holds_origins()) {
    const std::span<Value> written = outputs.empty() ? inputs : outputs;
    variables.put(written);
    Variable variable = site.variable;
    for (Value& value : written) {
      judge_write(variable, place, value);
      if (!outputs.empty())
        variable.sink = SinkKind::kOptimizerState;  // an optimizer's op writes its slots too
    }
  }
  report_write(site, inputs);
  // The variable may keep this memory, and is no gradient.
  for (const Value& value : site.type->arithmetic == OpType::kNone && outputs.empty() ? inputs : outputs) {
    if (value.storage) value.storage->from_gradient = false;
  }
}

}  // namespace

const OpType& OpType::of(std::string_view type) {
  static std::mutex mutex;
  static auto& known = *new std::map<std::string, OpType, std::less<>>;
  if (type.starts_with("__")) type = "__function";
  const std::lock_guard lock(mutex);
  const auto found = known.find(type);
  return found != known.end() ? found->second : known.emplace(type, describe_op(type)).first->second;
}

bool OpType::needs_read_back(DType dtype) const {
  // A float32 sum overflows only if its terms are about to.
  return is_inexact(dtype) && arithmetic != kNone && (arithmetic != kAdds || dtype == DType::kFloat16);
}

bool OpType::may_overflow_by(DType dtype, double largest) const {
  // A smaller term is lost in rounding before the sum reaches the limit.
  return arithmetic == kAdds && largest >= std::ldexp(info(dtype).largest, -DBL_MANT_DIG - 1);
}

bool OpType::judges_inputs() const {
  return op->traits.is(kDecides | kCasts | kTests | kCompares | kEscapes);
}

bool OpSite::is_idle_when_finite() const {
  return type->kind == OpType::kStores || type->kind == OpType::kReads || type->kind == OpType::kIgnored ||
         type->kind == OpType::kFillsPipeline || type->kind == OpType::kAsserts;
}

const Op& op_as_written(const OpType& written, const OpType& run) {
  const std::string& name = written.op->name;
  if (run.kind == OpType::kConstant) return *written.op;
  // x / sqrt(y) is run as x * rsqrt(y).
  if (name == "sqrt" && run.op->name == "rsqrt") return Recorder::instance().define_op("div", false, "rsqrt");
  if (name == run.op->name || !run.op->traits.is(kElementwise) ||
      !is_one_of(name, {"pow", "mul", "div", "log"}))
    return *run.op;
  return Recorder::instance().define_op(name, false, run.op->name);
}

void follow(const OpSite& site, const Place& place, std::span<Value> inputs, std::span<Value> outputs) {
  Values& values = Values::instance();
  if (site.is_idle_when_finite() && !values.holds_origins()) return;
  if (site.checks_gradient && values.holds_origins())
    values.judge(SinkKind::kGradient, place.stack, "step", inputs);
  switch (site.type->kind) {
    case OpType::kComputes:
    case OpType::kCalls:
      values.observe(place, inputs, outputs);
      if (site.type->gives_variance && outputs.size() > kVarianceSlot && values.holds_origins())
        judge_variance(place, outputs[kVarianceSlot]);
      break;
    case OpType::kConstant:
      for (Value& output : outputs) follow_constant(place, output);
      break;
    case OpType::kArrives:
      for (Value& output : outputs) {
        if (!containers().pipelines.take(output)) values.introduce(place.stack, output);
      }
      break;
    case OpType::kStores:
      containers().lists.put(inputs);
      for (Value& output : outputs) containers().lists.take(output);
      break;
    case OpType::kReads:
      for (Value& output : outputs) containers().variables.take(output);
      break;
    case OpType::kWrites:
      follow_write(site, place, inputs, outputs);
      break;
    case OpType::kAsserts:
      if (outputs.empty()) values.failed(place, inputs);
      break;
    case OpType::kFillsPipeline:
      containers().pipelines.put(inputs);
      break;
    case OpType::kIgnored:
      break;
  }
  if (site.is_loop_test && values.holds_origins() && !outputs.empty())
    values.loop_tested(place.stack, outputs[0]);
  if (site.is_loss && values.holds_origins())
    values.judge(SinkKind::kLoss, place.stack, "backward", outputs, {}, true);
}

bool has_stored_overflow() { return has_unjudged_overflow; }

void report_whole_call(const std::vector<Variable>& written, bool takes_gradient) {
  if (written.empty() && !takes_gradient) return;
  Recorder::instance().with_training([&](TrainingTracker& training) {
    if (takes_gradient) {
      training.forward_began();
      training.gradient_taken();
    }
    // Both branches of a `cond` may write one counter.
    std::set<uint64_t> stepped;
    for (const Variable& variable : written) {
      if (variable.use == Variable::kParameter) training.parameter_written();
      if (variable.use == Variable::kStepCounter && stepped.insert(variable.optimizer.id).second)
        training.optimizer_stepped(variable.optimizer);
    }
    training.forward_began();
  });
}

void report_end_of_graph() {
  if (!has_reported_write.exchange(false)) return;
  bool has_stepped = false;
  Recorder::instance().with_training([&](TrainingTracker& training) {
    const int64_t before = training.step();
    training.graph_ended();
    has_stepped = training.step() != before;
  });
  if (has_stepped) Values::instance().next_step();
}

void note_failure(std::string_view reason) {
  constexpr size_t kLongest = 200;
  const std::string what =
      "TensorFlow ops that whynan failed to follow: " + std::string(reason.substr(0, kLongest));
  whynan_api()->unwatched(what.c_str(), true);
}

void forget_stored_values() {
  has_unjudged_overflow = false;
  containers().lists.clear();
  containers().variables.clear();
  containers().pipelines.clear();
}

}  // namespace whynan::tf_adapter
