#include <fmt/core.h>

#include "whynan/blame/causes.h"

namespace whynan {
namespace {

bool is_inside(const Case& found, std::string_view function) {
  for (const Frame& frame : found.stack().frames) {
    if (!frame.library) break;
    if (frame.function == function) return true;
  }
  return false;
}

void word_for_distribution(const Case& found, Cause& cause) {
  // Outside its support a distribution writes an infinity, or takes log(0).
  const bool is_written = cause.name == "masked-value-in-loss";
  if (!is_written && cause.name != "log-of-zero" && cause.name != "log-of-negative") return;
  if (is_written && is_inside(found, "kl_divergence")) {
    cause.explanation =
        "the divergence is infinite: the second distribution gives probability 0 to what the first allows";
    cause.fix = "give the second distribution some probability wherever the first has any";
  } else if (is_inside(found, "log_prob")) {
    if (is_written) cause.explanation = "log_prob is -inf: a value has probability 0";
    cause.fix = "keep the values strictly inside the distribution's support, and its scale above 0";
  }
}

void word_for_loss(const Case& found, Cause& cause) {
  if (is_inside(found, "kl_div") && cause.name == "log-of-negative")
    cause.fix = "give kl_div probabilities as its target, or pass log_target=True";
  if (!is_inside(found, "cross_entropy") || found.op_is({"nll_loss", "cross_entropy"})) return;
  if (cause.name == "masked-value-in-loss" || cause.name == "mask-turned-nan") {
    cause.explanation += "; with label smoothing or soft targets, cross_entropy sums over every class";
    cause.fix = "use class indices and no smoothing, or sum over the allowed classes alone";
  }
}

}  // namespace

void word_for_caller(const Case& found, Cause& cause) {
  word_for_distribution(found, cause);
  word_for_loss(found, cause);
  if (is_inside(found, "normalize") && cause.name == "zero-over-zero" && found.birth.dtype == DType::kFloat16)
    cause.fix = "pass eps=1e-4 to normalize, or normalise in float32";
}

}  // namespace whynan
