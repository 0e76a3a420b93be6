#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "whynan/analysis/causes.h"
#include "whynan/analysis/phrases.h"

namespace whynan {
namespace {

using fmt::format;

constexpr std::string_view kGuardTheInput =
    "make the input safe before the op, as in f(where(ok, x, 1)); masking its result does not protect the "
    "gradient";

}  // namespace

Cause cause_in_derivative(const Case& found) {
  const std::string& op = found.site().op;
  const std::string x = found.variable();
  const auto slope = [&](std::string_view what, std::string_view value) {
    return format("{} is {}{}, and the slope of {} at {} is infinite", found.element(what), value,
                  found.share(), op, value);
  };
  // JAX raises the base to a power again for the slope, so a NaN that the loss left out is born a second
  // time.
  if (found.stack().runtime == Runtime::kJax && found.is_nan() && found.operand(0).value_or(0) < 0 &&
      op == "pow" && found.site().inner_op == "pow") {
    return {
        "where-gradient-trap",
        format(
            "{} is {}{}; the result of pow is left out there, but its slope is NaN too, and 0 × NaN is NaN",
            found.element("the base"), number(*found.operand(0)), found.share()),
        std::string(kGuardTheInput)};
  }
  if (found.op_is({"sqrt", "rsqrt"})) {
    return {"sqrt-gradient-at-zero", slope("the input", "0"),
            format("{}({} + {}), or use the square itself", op, x, found.tiny())};
  }
  if (op == "pow") {
    return {"pow-gradient-at-zero",
            format("the base is 0 or negative{}, where a power below 1, or one with a trained exponent, has "
                   "no finite slope",
                   found.share()),
            "add a small number to the base, or use " + found.at_least("base", found.margin())};
  }
  if (op == "acosh") {
    return {"acos-gradient-at-one", slope("the input", "1"),
            "use " + found.at_least(x, format("1 + {}", found.margin()))};
  }
  if (found.op_is({"acos", "asin", "atanh"})) {
    return {"acos-gradient-at-one", slope("the input", "1 or -1"),
            format("clamp the input to just inside its range: ±(1 - {})", found.margin())};
  }
  if (found.op_is({"linalg_vector_norm", "norm", "std", "hypot", "atan2", "angle", "cdist", "dist"})) {
    return {"norm-gradient-at-zero",
            format("the input is 0{}, where {} has no derivative", found.share(), op),
            "add a small number under the root, or move the input off 0"};
  }
  if (found.op_is({"linalg_eigh", "linalg_eig", "linalg_svd", "eigh", "eig", "svd"})) {
    return {
        "repeated-eigenvalues",
        format("two {} are equal, and the derivative of {} divides by their difference",
               op.ends_with("svd") ? "singular values" : "eigenvalues", op),
        "add a little noise or a graded diagonal to the matrix, or use only the values and not the vectors"};
  }
  if (found.op_is({"log", "log2", "log10", "log1p", "div", "reciprocal"})) {
    // The forward value was non-finite there too, and it did not reach the loss.
    return {
        "where-gradient-trap",
        format("{} is 0{}; the result of {} is left out there, but its slope is infinite, and 0 × inf is NaN",
               found.element(op == "div" ? "the divisor" : "the input"), found.share(), op),
        std::string(kGuardTheInput)};
  }
  if (found.op_is({"xlogy", "special_entr"})) {
    return {"singular-gradient",
            format("a probability is 0{}: {} takes 0 × log(0) as 0, but has no finite slope there",
                   found.share(), op),
            "compute it from log_softmax, or use " + found.at_least("p", found.tiny())};
  }
  if (found.op_is({"linalg_qr", "qr"})) {
    return {"singular-gradient",
            "the columns of the matrix are not independent, and the derivative of QR divides by a 0 on the "
            "diagonal of R",
            "add a little noise to the matrix, or drop the dependent columns"};
  }
  if (op == "logsumexp") {
    return {
        "singular-gradient",
        format("every term of the sum is -inf{}, where the derivative of logsumexp is 0/0", found.share()),
        "mask with a large negative number, such as -1e9, in place of -inf"};
  }
  return {
      "singular-gradient",
      format("the derivative of {} is {}{}, though its inputs are finite", op, found.value(), found.share()),
      format("keep the inputs of {} away from the points where it has no derivative", op)};
}

Cause cause_through_derivative(const Case& found, Cause birth) {
  const auto is_backward = [&](const Hop& hop) {
    return found.journal.site(hop.site).phase == Phase::kBackward;
  };
  const auto entry = std::find_if(found.sink.path.begin(), found.sink.path.end(), is_backward);
  if (entry == found.sink.path.end() || found.sink.kind == SinkKind::kWrongZero || found.growth) return birth;
  // A loss that is made of derivatives, as for a differential equation, has left nothing out.
  if (found.sink.kind == SinkKind::kLoss && found.sink.entered_layers) return birth;
  birth.explanation +=
      format("; the loss leaves it out, but the derivative of {} at {} multiplies it by 0, which is NaN",
             found.journal.site(entry->site).op, place(found.journal.stack_of(entry->site)));
  const BirthKind kind = found.birth.kind;
  if (found.site().phase == Phase::kInput) return birth;
  if (kind == BirthKind::kExternal || kind == BirthKind::kLiteral) {
    return {"masked-after-the-loss", birth.explanation,
            "drop or replace these entries before they are computed with, not after"};
  }
  if (!found.birth.masks.empty() || kind == BirthKind::kUninitialised || found.sink.entered_layers)
    return birth;
  return {"where-gradient-trap", birth.explanation, std::string(kGuardTheInput)};
}

}  // namespace whynan
