// Ops in which a non-finite value can vanish: they compare it, test it, replace it or decide by it.

#include "whynan/ops/families.h"

namespace whynan::op_family {

Rules decisions() {
  constexpr uint32_t kComparison = kElementwise | kCompares;
  constexpr uint32_t kTest = kElementwise | kTests;
  constexpr uint32_t kClamp = kElementwise | kMoves | kClamps;
  constexpr OpTraits kCast = {kElementwise | kArithmetic | kCasts | kOverwrites, -1,
                              [](double x, double) { return x; }};
  static constexpr auto kRules = std::to_array<OpRule>({
      {.names = "eq", .traits = {kComparison}, .tensorflow = "equal", .onnx = "Equal"},
      {.names = "ne", .traits = {kComparison}, .tensorflow = "not_equal"},
      {.names = "lt", .traits = {kComparison}, .tensorflow = "less", .onnx = "Less"},
      {.names = "le", .traits = {kComparison}, .tensorflow = "less_equal", .onnx = "LessOrEqual"},
      {.names = "gt", .traits = {kComparison}, .tensorflow = "greater", .onnx = "Greater"},
      {.names = "ge", .traits = {kComparison}, .tensorflow = "greater_equal", .onnx = "GreaterOrEqual"},
      {.names = "isnan", .traits = {kTest}, .tensorflow = "is_nan", .onnx = "IsNaN"},
      {.names = "isinf isposinf isneginf", .traits = {kTest}, .tensorflow = "is_inf", .onnx = "IsInf"},
      {.names = "isfinite", .traits = {kTest}, .tensorflow = "is_finite", .jax = "is_finite"},

      {.names = "where masked_fill",
       .traits = {kElementwise | kMoves | kSelects},
       .tensorflow = "select",
       .jax = "select_n"},
      {.names = "nan_to_num", .traits = {kElementwise | kMoves | kReplaces}},
      {.names = "clamp clamp_min clamp_max hardtanh",
       .traits = {kClamp},
       .tensorflow = "clip_by_value",
       .onnx = "Clip"},
      {.names = "maximum fmax", .traits = {kClamp}, .jax = "max", .onnx = "Max"},
      {.names = "minimum fmin", .traits = {kClamp}, .jax = "min", .onnx = "Min"},

      {.names = "cast copy quantize_linear dynamic_quantize_linear",
       .traits = kCast,
       .torch = "to_copy",
       .jax = "convert_element_type",
       .onnx = "CastLike",
       .overflow = {"cast-overflow", "{overflow}",
                    "scale or clamp the values before the cast, or keep them in a wider type"}},
      {.names = "quantize_per_* quantize_tensor* fake_quantize_*_affine fake_quantize_*_cachemask* "
                "linear_dynamic linear_relu_dynamic conv*d_dynamic",
       .traits = {kDecides}},

      {.names = "hardmax linear_classifier svm_classifier non_max_suppression", .traits = {kDecides}},
      {.names = "argmax", .traits = {kDecides | kPicksLargest}, .tensorflow = "arg_max", .onnx = "ArgMax"},
      {.names = "argmin", .traits = {kDecides}, .tensorflow = "arg_min", .onnx = "ArgMin"},
      {.names = "topk approx_top_k max min kthvalue median",
       .traits = {kMoves | kDecides},
       .tensorflow = "top_k",
       .jax = "top_k",
       .onnx = "TopK"},
      {.names = "sort", .traits = {kMoves | kDecides | kSortsNanLast}, .torch = "argsort"},
      {.names = "searchsorted bucketize digitize",
       .traits = {.flags = kDecides, .gives_integers = true},
       .tensorflow = "lower_bound upper_bound"},
      {.names = "mode", .traits = {kDecides}},
      {.names = "multinomial poisson binomial", .traits = {.flags = kDecides, .checks_values = true}},
      {.names = "sign heaviside", .traits = {kElementwise | kDecides}},
      {.names = "bernoulli", .traits = {.flags = kDecides | kOverwrites, .checks_values = true}},
      {.names = "item", .traits = {kEscapes}, .torch = "local_scalar_dense"},
      {.names = "save", .traits = {kEscapes}, .tensorflow = "save_slices"},
      {.names = "serialize_tensor serialize_sparse serialize_many_sparse as_string encode_wav",
       .traits = {kEscapes}},
      {.names = "end_of_loop", .traits = {kEscapes | kEndsLoop}},

      // A custom op, a foreign call, or a kernel in which a NaN can vanish.
      {.names = "unknown_code", .traits = {.is_opaque = true}},

      // These give truth values or counts, and take NaN for one more value.
      {.names = "nonzero nonzero_static count_nonzero all any equal allclose isin hash_tensor",
       .tensorflow = "where"},
      {.names = "check_numerics *_assert", .traits = {.checks_values = true}},
      {.names = "histc histogram*", .traits = {.checks_values = true}},
      {.names = "logical_* signbit", .traits = {kElementwise}},
      // A loss scaler's test, which its hook follows.
      {.names = "amp_foreach_non_finite_check_and_unscale amp_update_scale"},
  });
  return kRules;
}

}  // namespace whynan::op_family
