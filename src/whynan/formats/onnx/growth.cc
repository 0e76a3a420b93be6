#include "whynan/formats/onnx/growth.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "whynan/base/thresholds.h"
#include "whynan/base/words.h"
#include "whynan/formats/onnx/schema.h"

namespace whynan::onnx {
namespace {

using Operands = std::span<const std::optional<Bound>>;

constexpr double kUnbounded = std::numeric_limits<double>::infinity();
constexpr double kByteRange = 255;
constexpr double kDefaultEpsilon = 1e-5;

const std::unordered_map<std::string_view, Growth>& growths() {
  static const auto table = [] {
    std::unordered_map<std::string_view, Growth> all;
    const auto add = [&](Growth growth, std::initializer_list<std::string_view> ops) {
      for (const std::string_view op : ops) all[op] = growth;
    };
    add(Growth::kPicks,
        {"Abs",          "Cast",          "CastLike",  "Compress",  "Concat",  "ConstantOfShape",
         "DepthToSpace", "Dropout",       "Expand",    "Flatten",   "Gather",  "GatherElements",
         "GatherND",     "GlobalMaxPool", "Identity",  "Max",       "MaxPool", "Min",
         "Neg",          "Pad",           "ReduceMax", "ReduceMin", "Relu",    "Reshape",
         "Slice",        "SpaceToDepth",  "Split",     "Squeeze",   "Tile",    "TopK",
         "Transpose",    "Trilu",         "Unsqueeze", "Where"});
    add(Growth::kClips, {"Clip"});
    add(Growth::kSums, {"Add", "Mean", "Sub", "Sum"});
    add(Growth::kMultiplies, {"DequantizeLinear", "Mul"});
    add(Growth::kDivides, {"Div"});
    add(Growth::kScales, {"BatchNormalization"});
    add(Growth::kBlends, {"AveragePool", "Ceil", "Elu", "Floor", "Gelu", "GlobalAveragePool", "HardSwish",
                          "LeakyRelu", "Mish", "ReduceMean", "Resize", "Round", "Softplus", "Upsample"});
    add(Growth::kReduces, {"CumSum", "ReduceSum"});
    add(Growth::kContracts, {"Conv", "ConvTranspose", "Gemm", "MatMul"});
    add(Growth::kContractsBytes, {"ConvInteger", "MatMulInteger"});
    add(Growth::kQuantises, {"DynamicQuantizeLinear"});
    add(Growth::kSaturates, {"Cos", "Erf", "HardSigmoid", "Sigmoid", "Sin", "Softmax", "Tanh"});
    return all;
  }();
  return table;
}

double largest_of(Operands operands, size_t index, double otherwise) {
  return index < operands.size() && operands[index] ? operands[index]->largest : otherwise;
}

double sum_from(Operands operands, size_t first) {
  double sum = 0;
  for (size_t index = first; index < operands.size(); ++index) sum += largest_of(operands, index, 0);
  return sum;
}

double least_of(Operands operands, size_t index) {
  return index < operands.size() && operands[index] ? operands[index]->least : 0;
}

// Of a Clip.
bool has_finite_ends(Operands operands) {
  const auto is_finite = [](const std::optional<Bound>& end) {
    return end && !end->may_be_infinite && end->largest <= threshold::kSafeToSquare;
  };
  return operands.size() == 3 && is_finite(operands[1]) && is_finite(operands[2]);
}

// How many products add up to one element.
double terms_of(const Step& step, Operands operands) {
  const Stored* weights = operands.size() > 1 && operands[1] ? operands[1]->stored : nullptr;
  if (weights == nullptr || weights->shape.size() < 2) return threshold::kAssumedTerms;
  const std::vector<int64_t>& shape = weights->shape;
  if (step.op_type.starts_with("MatMul")) return static_cast<double>(shape[shape.size() - 2]);
  if (step.op_type == "Gemm") return static_cast<double>(std::max(shape[0], shape[1]));
  auto terms = static_cast<double>(shape[step.op_type == "ConvTranspose" ? 0 : 1]);
  for (const int64_t side : std::span(shape).subspan(2)) terms *= static_cast<double>(side);
  return terms;
}

// The number that it may put in its result, if an attribute holds one.
double fill_of(const Step& step) {
  if (step.op_type == "ConstantOfShape")
    return first_float_in(wire::payload_of(step.attribute("value"), 5)).value_or(0);
  if (step.op_type == "Clip")
    return std::max({step.number("min").value_or(0), -step.number("max").value_or(0), 0.0});
  return step.number("value").value_or(step.number("extrapolation_value").value_or(0));
}

double factor_of(const Step& step) {
  return std::max(
      {1.0, std::abs(step.number("alpha").value_or(1)), std::abs(step.number("beta").value_or(1))});
}

double largest_after(Growth growth, const Step* step, Operands operands, double widest) {
  const double first = largest_of(operands, 0, kUnbounded);
  const double second = largest_of(operands, 1, kUnbounded);
  switch (growth) {
    case Growth::kUnknown:
      break;
    case Growth::kPasses:
    case Growth::kPicks:
      return widest;
    case Growth::kClips:
      return has_finite_ends(operands) ? std::max(second, operands[2]->largest) : widest;
    case Growth::kSums:
      return sum_from(operands, 0);
    case Growth::kMultiplies:
      return (first + largest_of(operands, 2, 0)) * second;  // the third is a zero point
    case Growth::kDivides:
      return first / least_of(operands, 1);
    case Growth::kScales: {
      const double variance = least_of(operands, 4) + step->number("epsilon").value_or(kDefaultEpsilon);
      if (least_of(operands, 4) == 0) break;
      return (first + largest_of(operands, 3, 0)) * second / std::sqrt(variance) + largest_of(operands, 2, 0);
    }
    case Growth::kBlends:
      return 2 * factor_of(*step) * std::max(widest, 1.0);
    case Growth::kReduces:
      return widest * threshold::kAssumedTerms;
    case Growth::kContracts:
      return factor_of(*step) * (first * second * terms_of(*step, operands) + sum_from(operands, 2));
    case Growth::kContractsBytes:
      return kByteRange * kByteRange * terms_of(*step, operands);
    case Growth::kQuantises:
      return std::max(2 * first / kByteRange, 1.0);
    case Growth::kSaturates:
      return 1;
    case Growth::kNormalises: {
      // Its scale and its bias follow what it normalises, in a skip norm after the second term.
      const size_t terms = step->op_type.starts_with("Skip") ? 2 : 1;
      return std::sqrt(threshold::kAssumedTerms) * std::max(sum_from(operands, terms), 1.0);
    }
  }
  return kUnbounded;
}

}  // namespace

Growth growth_of(const Step& step, size_t slot) {
  const auto found = growths().find(step.op_type);
  if (found == growths().end() || !is_one_of(step.domain, {"", "ai.onnx", "com.microsoft"}))
    return Growth::kUnknown;
  // In training, these scale by what the run itself decides.
  if ((step.op_type == "Dropout" && step.inputs.size() > 2) || (found->second == Growth::kScales && slot > 0))
    return Growth::kUnknown;
  return found->second;
}

Bound bound_after(Growth growth, const Step* step, Operands operands, DType result) {
  if (growth == Growth::kUnknown) return {};
  if (growth == Growth::kPasses && operands.size() == 1) return operands[0].value_or(Bound{});
  const double fill = growth != Growth::kPasses ? fill_of(*step) : 0;
  double widest = std::isfinite(fill) ? std::abs(fill) : 0;
  int infinite = std::isinf(fill) ? 1 : 0;
  bool takes_nan = std::isnan(fill);
  for (const std::optional<Bound>& operand : operands) {
    if (!operand) continue;
    widest = std::max(widest, operand->largest);
    infinite += operand->may_be_infinite ? 1 : 0;
    takes_nan = takes_nan || operand->may_be_nan;
  }
  const double largest = largest_after(growth, step, operands, widest);
  const bool computes = growth != Growth::kPasses && growth != Growth::kPicks && growth != Growth::kClips;
  if (std::isnan(largest) || (computes && std::isinf(largest))) return {};
  const bool overflows = largest > threshold::kSafeToSum;
  // A sum of float16 terms is kept in float32, so only its total can be too large.
  const bool is_narrow = is_inexact(result) && largest > info(result).largest;
  const bool keeps_infinity =
      growth != Growth::kSaturates && !(growth == Growth::kClips && has_finite_ends(operands));
  // Infinities of both signs may meet, or one and a zero. A norm's variance may round to 0 or below it.
  const bool makes_nan = growth == Growth::kSums
                             ? infinite > 1
                             : computes && (infinite > 0 || overflows || growth == Growth::kNormalises);
  return {largest, takes_nan || makes_nan, overflows || is_narrow || (keeps_infinity && infinite > 0)};
}

}  // namespace whynan::onnx
