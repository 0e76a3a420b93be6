#include "whynan/analysis/diff/rounding.h"

#include <algorithm>
#include <cmath>

#include "whynan/base/words.h"

namespace whynan::diff {
namespace {

using namespace op_flag;

constexpr double kRoundings = 3;
constexpr double kDrifts = 3;
constexpr double kSiteDrifts = 2;
// An error that the next summaries do not confirm fades.
constexpr double kFading = 0.7;
// Gradients are sums of terms of both signs.
constexpr double kGradientFactor = 5;
constexpr double kMaxExponent = 16;
constexpr double kHiddenRoundings = 16;
constexpr double kHiddenInGradients = 1.5;
constexpr double kAtGate = 0.4;
constexpr double kAfterGate = 0.05;
constexpr double kAfterUpdates = 0.03;

// By how much the op may raise the relative error of its operands.
double amplification(const RanOp& op, const Output& output, std::span<const Operand> operands,
                     const Noise& noise, double magnitude) {
  const std::string& name = op.spot->op();
  if (op.spot->traits.is(kNormalisesRow | kExponential) || name == "sigmoid")
    return std::sqrt(std::clamp(noise.magnitude, 1.0, kMaxExponent));
  if (magnitude == 0 || operands.empty()) return 1;
  // Where terms cancel, the error stays in proportion to them.
  double terms = 0;
  if (op.spot->traits.is(kContracts) && operands.size() >= 2) {
    // Their largest elements seldom meet.
    const size_t last = name.starts_with("convolution") ? 1 : operands.size() - 1;
    terms = operands[last].noise.magnitude * operands[last - 1].noise.magnitude / 2;
  } else if (is_one_of(name, {"sum", "nansum", "bias_add_grad", "embedding_dense_backward"})) {
    const auto each = static_cast<double>(operands[0].elements) / std::max<int64_t>(output.health.count, 1);
    terms = noise.magnitude * std::max(1.0, std::sqrt(each) / 4);
  } else if (is_one_of(name, {"sin", "cos", "remainder", "fmod"})) {
    terms = noise.magnitude;
  } else if (op.spot->site.phase == Phase::kOptimizer && !op.event.inputs.empty() &&
             output.value.storage == op.event.inputs[0].storage) {  // NOLINT(bugprone-branch-clone)
    terms = operands[0].noise.magnitude;  // the others are scaled by a rate that is not recorded
  } else if (is_one_of(name, {"add", "sub", "mean", "lerp", "cumsum", "mse_loss", "nll_loss"})) {
    terms = noise.magnitude / (name == "add" || name == "sub" ? 1 : 4);
  } else if (name.find("backward") != std::string::npos && name.find("loss") == std::string::npos) {
    terms = operands[0].noise.magnitude;
  }
  return std::max(1.0, terms / magnitude);
}

}  // namespace

void Noise::add(const Noise& other) {
  coarsest = coarser(coarsest, other.coarsest);
  drift = std::max(drift, other.drift);
  magnitude = std::max(magnitude, other.magnitude);
  is_exact = is_exact && other.is_exact;
}

double plain_tolerance(const RanOp& op, const Noise& noise) {
  // Each update leaves its own errors in the weights.
  const double updates =
      std::sqrt(1.0 + static_cast<double>(std::max<int64_t>(op.event.step.value_or(0), 0)));
  const double factor = op.spot->site.phase == Phase::kForward ? 1 : kGradientFactor;
  return kRoundings * rounding_of(noise.coarsest) * updates * factor + kDrifts * noise.drift;
}

Allowance allow(const RanOp& op, const Output& output, std::span<const Operand> operands, const Noise& noise,
                const Distance& distance, double site_drift) {
  const double factor = amplification(op, output, operands, noise, distance.magnitude);
  if (noise.is_exact) {
    return {rounding_of(output.dtype) * (may_round(op) ? factor : 1), std::min(distance.relative, 1.0)};
  }
  const double carried = std::max(noise.drift * kFading, rounding_of(noise.coarsest) / 4 * factor);
  const double observed = is_inexact(output.dtype) ? distance.relative : 0;
  return {plain_tolerance(op, noise) * factor + kSiteDrifts * site_drift,
          std::min(std::max(observed, carried), 1.0)};
}

double sudden_error(const RanOp& op, DType coarsest) {
  const Spot& spot = *op.spot;
  // Deep in a model, single elements are further off than the summaries show, and a product may pick them
  // out.
  const double hidden = kHiddenRoundings * rounding_of(coarsest) * (spot.traits.is(kContracts) ? 2 : 1);
  if (spot.site.phase == Phase::kForward) return std::max(hidden, op.event.step > 0 ? kAfterUpdates : 0);
  // A value near a threshold passes its gradient in one run alone.
  const bool is_gate =
      is_one_of(spot.site.op, {"relu", "leaky_relu", "abs", "l1_loss", "where", "max", "min", "amax", "clamp",
                               "hardtanh", "relu6", "relu_grad", "maximum", "minimum"}) ||
      spot.site.op.starts_with("max_pool");
  const bool normalises =
      spot.site.phase == Phase::kOptimizer && (spot.traits.is(kDivides) || spot.op() == "sign");
  return std::max(hidden * kHiddenInGradients, is_gate || normalises ? kAtGate : kAfterGate);
}

double flush_limit(DType dtype) { return is_inexact(dtype) ? info(dtype).smallest_normal : 0; }

bool is_narrow(DType dtype) { return rounding_of(dtype) > rounding_of(DType::kFloat32); }

bool may_round(const RanOp& op) {
  const std::vector<Output>& outputs = op.event.outputs;
  if (outputs.empty() || !is_inexact(outputs[0].dtype) || op.spot->is_random) return false;
  return !op.spot->traits.is(kMoves | kCasts) &&
         !is_one_of(op.spot->op(), {"add", "sub", "mul", "neg", "abs"});
}

}  // namespace whynan::diff
