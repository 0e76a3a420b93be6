#include "whynan/formats/onnx/survey.h"

#include <algorithm>
#include <unordered_map>

#include "whynan/base/words.h"
#include "whynan/formats/onnx/onnx.h"
#include "whynan/ops/probe_planner.h"

namespace whynan::onnx {
namespace {

// How far a value follows the model's inputs.
enum class Range : uint8_t {
  kFixed,  // not at all, or only their shapes
  kTame,   // an integer, or a sum of such
  kWild,
};

struct Known {
  Range range = Range::kFixed;
  const Step* producer = nullptr;
  std::string_view tensor;  // of a stored one
  size_t value = Bounds::kOmitted;
  bool follows_convolution = false;  // by ops that the runtime may fuse into it
};
using Scope = std::unordered_map<std::string_view, Known>;

Known find(const Scope& scope, const Step& step, size_t input) {
  const auto found = input < step.inputs.size() ? scope.find(step.inputs[input]) : scope.end();
  return found != scope.end() ? found->second : Known{};
}

Range range_after(const Scope& scope, const Step& step) {
  if (is_one_of(step.op_type, {"Shape", "Size"})) return Range::kFixed;
  if (!step.bodies.empty() || step.op_type.starts_with("Random")) return Range::kWild;
  Range range = Range::kFixed;
  for (size_t input = 0; input < step.inputs.size(); ++input)
    range = std::max(range, find(scope, step, input).range);
  const bool stays_tame =
      is_one_of(step.op_type, {"Add", "Cast", "Clip", "DequantizeLinear", "Expand", "Identity", "Max", "Min",
                               "ReduceSum", "Reshape", "Squeeze", "Sub", "Unsqueeze"});
  return range == Range::kTame && !stays_tame ? Range::kWild : range;
}

// The x of sqrt(mean(x²) + epsilon), which the runtime fuses into a layer or RMS norm.
std::optional<Known> squared_in_norm(const Scope& scope, const Known& divisor) {
  const auto made_by = [](const Known& value, std::string_view op_type) {
    return value.producer != nullptr && value.producer->op_type == op_type;
  };
  if (!made_by(divisor, "Sqrt")) return std::nullopt;
  const Known sum = find(scope, *divisor.producer, 0);
  for (size_t side = 0; side < 2 && made_by(sum, "Add"); ++side) {
    const Known mean = find(scope, *sum.producer, side);
    const Known square = made_by(mean, "ReduceMean") ? find(scope, *mean.producer, 0) : Known{};
    if (square.producer == nullptr) continue;
    const Known base = find(scope, *square.producer, 0);
    const Known other = find(scope, *square.producer, 1);
    if (made_by(square, "Mul") && base.value == other.value) return base;
    if (made_by(square, "Pow") && other.range == Range::kFixed &&
        first_float_in(other.tensor).value_or(2) == 2)
      return base;
  }
  return std::nullopt;
}

bool follows_convolution(const Scope& scope, const Step& step) {
  if (is_one_of(step.op_type, {"Conv", "ConvTranspose"})) return true;
  return is_one_of(step.op_type,
                   {"Add", "BatchNormalization", "Cast", "Dropout", "Identity", "Mul", "Sum"}) &&
         (find(scope, step, 0).follows_convolution || find(scope, step, 1).follows_convolution);
}

// Whether measures in its bodies can come out through its outputs.
bool takes_more_outputs(const Step& step) {
  return step.kind != Step::Kind::kNode && step.attribute("scan_output_axes").empty() &&
         step.attribute("scan_output_directions").empty();
}

// Its ops are the plan's steps.
ProbePlanner planner_for(const Plan& plan, const Scope& scope) {
  ProbePlanner planner;
  std::unordered_map<std::string_view, size_t> numbers;
  // Most values have no declared type.
  const auto number_of = [&](std::string_view name, DType dtype = DType::kUnknown) {
    if (const auto found = numbers.find(name); found != numbers.end()) return found->second;
    const Known known = scope.contains(name) ? scope.at(name) : Known{};
    ProbePlanner::Value value{dtype != DType::kUnknown ? dtype : DType::kFloat32};
    if (known.range == Range::kFixed) value.constant = first_float_in(known.tensor).value_or(0);
    return numbers[name] = planner.add_value(value);
  };
  for (size_t index = 0; index < plan.inputs.size(); ++index)
    number_of(plan.inputs[index], dtype_of(plan.input_types[index]));
  for (const Step& step : plan.steps) {
    const std::string name = neutral_name(Runtime::kOnnx, step.op_type);
    OpTraits traits = op_traits(name);
    std::span<const std::string_view> read = step.inputs;
    // The CPU provider clips their gates, which turns NaN into a number.
    const bool is_recurrent = is_one_of(step.op_type, {"GRU", "LSTM", "RNN"});
    if (is_recurrent) traits = {op_flag::kDecides};
    if (is_recurrent || traits.is(op_flag::kCasts)) read = read.first(std::min<size_t>(read.size(), 1));
    std::vector<size_t> operands;
    std::vector<size_t> results;
    for (const std::string_view input : read) operands.push_back(number_of(input));
    for (size_t slot = 0; slot < step.outputs.size(); ++slot) {
      // One that is omitted has no name, and one that is given twice would close a circle.
      const bool is_new = !step.outputs[slot].empty() && !numbers.contains(step.outputs[slot]);
      results.push_back(is_new ? number_of(step.outputs[slot], step.output_types[slot].dtype)
                               : planner.add_value({}));
    }
    planner.add_op(name, traits, std::move(operands), std::move(results));
  }
  for (const std::string_view output : plan.outputs) planner.add_result(number_of(output));
  return planner;
}

class Surveyor {
 public:
  explicit Surveyor(Survey& found) : found_(found) {}

  void survey(const Plan& main, const ReadStored& read) {
    Scope scope;
    for (size_t index = 0; index < main.inputs.size(); ++index) {
      const graph::Type type = type_of(main.input_types[index]);
      scope[main.inputs[index]] = {
          .range = may_be_float(type) ? Range::kWild : Range::kTame,
          .value = bounds_.add({.name = main.inputs[index], .type = type, .is_feed = true})};
    }
    visit(main, std::move(scope), Place::kMain);

    const Bounds::Checks checks = bounds_.solve(read);
    found_.limit = checks.limit;
    found_.rests_on_weights = checks.rests_on_weights;
    for (const size_t feed : checks.feeds) found_.feeds.push_back(bounds_.at(feed).name);
    for (const size_t value : checks.sized) probe(value, true);
    for (const size_t value : checks.probed) probe(value, false);
  }

 private:
  using Place = Bounds::Place;

  // `scope` has the body's inputs and captures. Returns its outputs.
  std::vector<Known> visit(const Plan& plan, Scope scope, Place place) {
    for (const int32_t type : plan.input_types) found_.has_float16 |= dtype_of(type) == DType::kFloat16;
    // Old models list their initializers as inputs too.
    for (const auto& [name, stored] : plan.stored) {
      scope[name] = {.tensor = stored.tensor,
                     .value = bounds_.add(
                         {.name = name, .type = type_of(stored.type), .place = place, .stored = &stored})};
    }
    for (const Step& step : plan.steps) add_step(scope, step, place);
    const ProbePlanner planner = planner_for(plan, scope);
    note_error_functions(plan, scope);
    for (size_t index = 0; index < plan.steps.size(); ++index)
      note_sinks(scope, plan.steps[index], planner.probes_of(index), place);
    std::vector<Known> outputs;
    for (const std::string_view name : plan.outputs) outputs.push_back(scope[name]);
    return outputs;
  }

  void add_step(Scope& scope, const Step& step, Place place) {
    ++found_.nodes;
    Bounds::Value made{.place = place, .step = &step};
    for (size_t input = 0; input < step.inputs.size(); ++input) {
      made.operands.push_back(find(scope, step, input).value);
      bounds_.note_use(made.operands.back(), step.inputs[input]);
    }
    const Place inner = place != Place::kClosed && takes_more_outputs(step) ? Place::kInner : Place::kClosed;
    std::vector<std::vector<Known>> results;
    for (const Plan& body : step.bodies)
      results.push_back(visit(body, scope_for(body, scope, step, inner), inner));
    const std::optional<Known> squared =
        step.op_type == "Div" ? squared_in_norm(scope, find(scope, step, 1)) : std::nullopt;
    const bool is_norm = normalised_inputs(step) > 0 || (squared && squared->value == made.operands[0]);
    const Range range = range_after(scope, step);
    const bool is_fused = follows_convolution(scope, step);
    for (size_t slot = 0; slot < step.outputs.size(); ++slot) {
      const graph::Type& type = step.output_types[slot];
      Known known{.range = may_be_float(type) ? range : std::min(range, Range::kTame),
                  .producer = &step,
                  .follows_convolution = is_fused};
      Bounds::Value value = made;
      value.name = step.outputs[slot];
      value.type = type;
      value.growth = is_norm && slot == 0 ? Growth::kNormalises : growth_of(step, slot);
      // What it scales its result by. The divisor of a norm that is written out has no part in that.
      if (value.growth == Growth::kNormalises && squared) value.operands.resize(1);
      if (step.kind == Step::Kind::kIf || step.kind == Step::Kind::kCall) {
        value.growth = Growth::kPasses;
        value.operands.clear();
        for (const std::vector<Known>& outputs : results) {
          if (slot >= outputs.size()) continue;
          value.operands.push_back(outputs[slot].value);
          known.follows_convolution |= outputs[slot].follows_convolution;
        }
      }
      known.value = bounds_.add(std::move(value));
      if (!step.outputs[slot].empty()) scope[step.outputs[slot]] = known;
      found_.has_float16 |= type.dtype == DType::kFloat16;
    }
  }

  // A body has values of its own, since a probe in a branch says nothing of the runs that take the other.
  Scope scope_for(const Plan& body, const Scope& outer, const Step& step, Place place) {
    Scope scope;
    const auto pass = [&](std::string_view name, const Known& known) {
      if (known.value == Bounds::kOmitted) return;
      const Bounds::Value& from = bounds_.at(known.value);
      scope[name] = {.range = known.range,
                     .value = bounds_.add({.name = name,
                                           .type = from.type,
                                           .place = place,
                                           .growth = Growth::kPasses,
                                           .operands = {known.value}}),
                     .follows_convolution = known.follows_convolution};
    };
    for (const std::string_view name : step.captures) {
      if (const auto found = outer.find(name); found != outer.end()) pass(name, found->second);
    }
    for (size_t index = 0; index < body.inputs.size(); ++index) {
      if (step.kind == Step::Kind::kCall) {
        pass(body.inputs[index], find(outer, step, index));
        continue;
      }
      // A loop's state may grow with every iteration.
      graph::Type type = type_of(body.input_types[index]);
      if (const size_t first = find(outer, step, index).value;
          type.kind == graph::Type::kUnknown && first != Bounds::kOmitted && step.kind != Step::Kind::kNode)
        type = bounds_.at(first).type;
      scope[body.inputs[index]] = {
          .range = may_be_float(type) ? Range::kWild : Range::kTame,
          .value = bounds_.add({.name = body.inputs[index], .type = type, .place = place})};
    }
    return scope;
  }

  // The Erf of ONNX Runtime 1.23 turns NaN into a number. In a GELU, x * (1 + erf(x / c)), the NaN goes on.
  void note_error_functions(const Plan& plan, const Scope& scope) {
    std::set<std::string_view> scaled;
    for (const Step& step : plan.steps) {
      if (step.op_type == "Mul") scaled.insert(step.inputs.begin(), step.inputs.end());
    }
    for (const Step& step : plan.steps) {
      if (step.op_type != "Erf") continue;
      const Known operand = find(scope, step, 0);
      const Step* before = operand.producer;
      const bool is_gelu = before != nullptr && before->op_type == "Div" && !before->inputs.empty() &&
                           scaled.contains(before->inputs[0]);
      if (!is_gelu) bounds_.require(operand.value, Need::kNoNan);
    }
  }

  void note_sinks(const Scope& scope, const Step& step, const std::vector<ProbePlanner::Probe>& probes,
                  Place place) {
    found_.is_random |=
        step.op_type.starts_with("Random") || is_one_of(step.op_type, {"Bernoulli", "Multinomial"});
    found_.lacks_probes |= step.op_type == "EPContext";  // a subgraph that a provider has compiled
    const Known first = find(scope, step, 0);
    // Fused into a convolution, these skip NaN.
    if (first.follows_convolution &&
        is_one_of(step.op_type, {"Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh"}))
      bounds_.require(first.value, Need::kNoNanInFusion);
    if (is_one_of(step.op_type, {"GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMin"}))
      bounds_.require(first.value, Need::kNoNan);
    for (size_t input = 0; input < normalised_inputs(step); ++input)
      bounds_.require(find(scope, step, input).value, Need::kSafeToSquare);
    for (size_t input = 0; is_opaque(step) && input < step.inputs.size(); ++input)
      bounds_.require(find(scope, step, input).value, Need::kFiniteAndSafeToSquare);
    if (is_one_of(step.op_type, {"DynamicQuantizeLinear", "QuantizeLinear"}))
      return bounds_.require(first.value, Need::kFinite);
    for (const ProbePlanner::Probe& probe : probes) {
      const Known operand = find(scope, step, probe.operand);
      if (operand.range != Range::kWild) continue;
      const auto is_float16 = [&](const Known& known) {
        return known.value != Bounds::kOmitted && bounds_.at(known.value).type.dtype == DType::kFloat16;
      };
      if (const std::optional<Known> squared = squared_in_norm(scope, operand)) {
        bounds_.require(squared->value, Need::kSafeToSquare);
        found_.squares_float16 |= is_float16(*squared);
      } else if (place != Place::kMain || is_float16(operand) || probe.hazard == Hazard::kTest ||
                 probe.hazard == Hazard::kSaturation) {
        // These take more nodes or are large, so they get a probe only if they can be non-finite.
        bounds_.require(operand.value, Need::kFinite);
      } else {
        add_once(found_.outputs, step.inputs[probe.operand]);
      }
    }
  }

  static void add_once(std::vector<std::string_view>& names, std::string_view name) {
    if (std::ranges::find(names, name) == names.end()) names.push_back(name);
  }

  void probe(size_t index, bool is_sized) {
    const Bounds::Value& value = bounds_.at(index);
    // Anything else may be text or a sequence, on which the added nodes would fail.
    const bool is_number = value.type.kind == graph::Type::kNumber;
    if (is_number && value.place != Place::kClosed && !value.use.empty()) {
      const bool is_float32 = value.type.dtype == DType::kFloat32;
      found_.measures.push_back({value.use, is_sized, is_float32});
    } else if (value.place == Place::kMain && value.type.kind == graph::Type::kUnknown) {
      add_once(found_.outputs, value.name);
      if (is_sized) add_once(found_.sized_outputs, value.name);
    } else {
      found_.lacks_probes = true;
    }
  }

  Survey& found_;
  Bounds bounds_;
};

}  // namespace

size_t normalised_inputs(const Step& step) {
  if (is_one_of(step.op_type, {"SkipLayerNormalization", "SkipSimplifiedLayerNormalization"})) return 2;
  if (step.op_type == "BatchNormalization")
    return std::ranges::count(step.integers("training_mode"), 1) > 0 ? 1 : 0;
  const bool is_norm =
      is_one_of(step.op_type, {"GroupNormalization", "InstanceNormalization", "LayerNormalization",
                               "LpNormalization", "MeanVarianceNormalization", "Normalizer",
                               "RMSNormalization", "SimplifiedLayerNormalization"});
  return is_norm ? 1 : 0;
}

bool is_opaque(const Step& step) {
  const bool is_custom = !is_one_of(step.domain, {"", "ai.onnx", "ai.onnx.ml", "com.microsoft"});
  return step.bodies.empty() &&
         (is_custom ||
          is_one_of(step.op_type, {"EmbedLayerNormalization", "FusedConv", "GroupNorm", "LRN",
                                   "NhwcFusedConv", "QEmbedLayerNormalization", "SkipGroupNorm"}));
}

Survey survey(const Program& program, const ReadStored& read) {
  Survey found;
  Surveyor(found).survey(program.main, read);
  return found;
}

}  // namespace whynan::onnx
