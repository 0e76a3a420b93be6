#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "whynan/blame/causes.h"
#include "whynan/blame/phrases.h"
#include "whynan/ops/families.h"

namespace whynan {

using fmt::format;
using op_family::kGuardTheInput;

Cause cause_in_derivative(const Case& found) {
  const std::string& op = found.site().op;
  // The slope raises the base to a power again, so a NaN that the loss left out is born a second time.
  if (found.is_nan() && found.operand(0).value_or(0) < 0 && op == "pow" && found.site().inner_op == "pow") {
    return {
        "where-gradient-trap",
        format(
            "{} is {}{}; the result of pow is left out there, but its slope is NaN too, and 0 × NaN is NaN",
            found.element("the base"), number(*found.operand(0)), found.share()),
        std::string(kGuardTheInput)};
  }
  if (const Explanation& own = op_rule(op).slope; !own.cause.empty()) return fill_in(own, found);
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
