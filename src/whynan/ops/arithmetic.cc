// Elementwise arithmetic, powers, exponentials and logarithms.

#include <cmath>

#include "whynan/ops/families.h"

namespace whynan::op_family {

Rules arithmetic() {
  constexpr uint32_t kPlain = kElementwise | kArithmetic;
  constexpr uint32_t kExp = kPlain | kExponential | kUnderflows | kNeverMasks;
  constexpr uint32_t kDivision = kElementwise | kDivides;
  constexpr uint32_t kLog = kElementwise | kHasPoles | kLogarithm;
  constexpr Explanation kNoRoot = {
      "sqrt-of-negative", "{operand} is {negative}{share}, which has no real square root",
      "check the sign of the input; if rounding alone made it negative, take {op}({x_above_tiny})"};
  constexpr Explanation kSlopeOfRoot = {"sqrt-gradient-at-zero",
                                        "{operand} is 0{share}, and the slope of {op} at 0 is infinite",
                                        "{op}({x} + {tiny}), or use the square itself"};
  constexpr Explanation kSlopeOfEntropy = {
      "singular-gradient",
      "a probability is 0{share}: {op} takes 0 × log(0) as 0, but has no finite slope there",
      "compute it from log_softmax, or use {x_above_tiny}"};
  static constexpr auto kRules = std::to_array<OpRule>({
      {.names = "add",
       .traits = {kPlain | kKeepsMasks, -1, [](double x, double y) { return x + y; }},
       .tensorflow = "add_n bias_add accumulate_n",
       .jax = "add_any",
       .onnx = "Sum"},
      {.names = "psum", .traits = {kPlain | kKeepsMasks}},
      {.names = "sub",
       .traits = {.flags = kPlain | kKeepsMasks,
                  .formula = [](double x, double y) { return x - y; },
                  .subtracts = true},
       .torch = "rsub",
       .jax = "subtract"},
      {.names = "neg", .traits = {kPlain | kKeepsMasks, -1, [](double x, double) { return -x; }}},
      {.names = "mul", .traits = {kPlain, -1, [](double x, double y) { return x * y; }}},
      {.names = "abs", .traits = {kPlain, -1, [](double x, double) { return std::abs(x); }}},
      {.names = "square", .traits = {kPlain | kNeverMasks, -1, [](double x, double) { return x * x; }}},
      {.names = "squared_difference",
       .traits = {kPlain | kNeverMasks, -1, [](double x, double y) { return (x - y) * (x - y); }}},
      {.names = "addcmul lerp ldexp mul_no_nan add_relu deg2rad rad2deg reduce_precision masked_scale "
                "fma fmuladd polynomial one_minus_square",
       .traits = {kPlain}},
      {.names = "hypot", .traits = {kPlain}, .slope = kSlopeOfNorm},
      {.names = "atan2 angle", .traits = {kElementwise}, .slope = kSlopeOfNorm},
      {.names = "nextafter", .traits = {.flags = kElementwise, .depends_on_type = true}},
      {.names = "ceil floor round trunc", .traits = {.flags = kElementwise, .gives_integers = true}},
      {.names = "frac frexp copysign sgn real imag complex polar conj "
                "conj_physical cbrt",
       .traits = {kElementwise}},

      {.names = "div",
       .traits = {kDivision, 1, [](double x, double y) { return x / y; }},
       .tensorflow = "real_div xdivy truncate_div",
       .slope = kSlopeAtPole},
      {.names = "div_no_nan",
       .traits = {kDivision, 1, [](double x, double y) { return y == 0 ? 0 : x / y; }}},
      {.names = "floor_divide",
       .traits = {.flags = kDivision,
                  .divisor = 1,
                  .formula = [](double x, double y) { return std::floor(x / y); },
                  .gives_integers = true},
       .tensorflow = "floor_div"},
      {.names = "remainder",
       .traits = {kDivision, 1},
       .tensorflow = "floor_mod mod truncate_mod",
       .jax = "rem"},
      {.names = "fmod", .traits = {kDivision, 1}, .onnx = "Mod"},
      {.names = "addcdiv", .traits = {kDivision, 2}},
      {.names = "reciprocal",
       .traits = {kDivision, 0, [](double x, double) { return 1 / x; }},
       .tensorflow = "inv",
       .slope = kSlopeAtPole},

      {.names = "pow",
       .traits = {kDivision | kNeverMasks, 0, [](double x, double y) { return std::pow(x, y); }},
       .jax = "integer_pow",
       .nan = {"pow-of-negative", "{operand} is {negative}{share}, which has no real fractional power",
               "clamp the base at a small positive number, or raise its absolute value and restore the sign"},
       .slope =
           {"pow-gradient-at-zero",
            "the base is 0 or negative{share}, where a power below 1, or one with a trained exponent, has "
            "no finite slope",
            "add a small number to the base, or use {x_above_margin}"}},
      {.names = "sqrt",
       .traits = {kElementwise | kHasPoles, -1, [](double x, double) { return std::sqrt(x); }},
       .nan = kNoRoot,
       .slope = kSlopeOfRoot},
      {.names = "rsqrt",
       .traits = {kDivision, 0, [](double x, double) { return 1 / std::sqrt(x); }},
       .nan = kNoRoot,
       .slope = kSlopeOfRoot},
      {.names = "sqrt_grad rsqrt_grad reciprocal_grad", .traits = {kElementwise | kHasPoles}},

      {.names = "exp", .traits = {kExp, -1, [](double x, double) { return std::exp(x); }}},
      {.names = "exp2", .traits = {kExp, -1, [](double x, double) { return std::exp2(x); }}},
      {.names = "expm1", .traits = {kExp, -1, [](double x, double) { return std::expm1(x); }}},
      {.names = "exp2m1", .traits = {kExp}},
      {.names = "log log2 log10 log1p log2p1", .traits = {kLog}, .slope = kSlopeAtPole},
      {.names = "xlogy", .traits = {kLog}, .slope = kSlopeOfEntropy},
      {.names = "special_entr", .traits = {kElementwise | kHasPoles}, .slope = kSlopeOfEntropy},
      {.names = "special_xlog1py", .traits = {kElementwise | kHasPoles}, .tensorflow = "xlog1py"},
  });
  return kRules;
}

}  // namespace whynan::op_family
