#include "whynan/blame/causes.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "whynan/base/thresholds.h"
#include "whynan/blame/phrases.h"
#include "whynan/lineage/unwritten_memory.h"
#include "whynan/ops/op_rule.h"

namespace whynan {
namespace {

using fmt::format;

std::string_view type_name(const Case& found) { return info(found.birth.dtype).name; }

std::string mask_places(const Case& found) {
  std::vector<std::string> places;
  for (const uint32_t site : found.birth.masks) {
    places.push_back(format("{} at {}", found.journal.site(site).op, place(found.journal.stack_of(site))));
  }
  return format("{}", fmt::join(places, " and "));
}

bool follows_negative_infinity(const Case& found) {
  return std::any_of(found.journal.births.begin(), found.journal.births.end(), [&](const auto& other) {
    return other.second.value < 0 && other.second.sequence < found.birth.sequence &&
           other.second.site != found.birth.site;
  });
}

// Says where an operand's zero came from, if it is a tiny number that did not fit.
std::string underflow_of(const Case& found, size_t operand) {
  const std::string_view op = found.producer(operand);
  if (!op_traits(op).is(op_flag::kUnderflows)) return "";
  const std::string where = place(found.journal.stack_of(found.birth.operands[operand].producer));
  // An exponential of -inf is 0 by right, and the trace does not say what it was given.
  if (op != "linalg_det" && follows_negative_infinity(found))
    return format("; {} at {} underflowed or was given -inf", op, where);
  return format("; it underflowed in {} at {}", op, where);
}

// An eps is added or used as a bound.
std::string_view lost_eps(const Case& found, size_t operand) {
  const std::string_view op = found.producer(operand);
  return found.birth.dtype == DType::kFloat16 && (op == "add" || op == "clamp_min" || op == "clamp")
             ? "; in float16 an eps below 3e-08 rounds to 0"
             : "";
}

Cause from_finite_garbage(const Case& found) {
  const int64_t elements = element_count(found.birth.shape);
  const std::string part = found.birth.count < elements ? format("{} of its {}", grouped(found.birth.count),
                                                                 counted(elements, "element"))
                                                        : "it";
  const uint32_t reader = found.sink.path.empty() ? found.sink.site : found.sink.path.front().site;
  const Stack& stack = found.journal.stack_of(reader);
  return {
      "uninitialised-memory",
      format("the memory was allocated here, and {} had not been written when {} read it at {}{}; such "
             "memory often holds zeros, but may hold anything in another run",
             part, found.journal.site(reader).op, place(stack),
             stack.name.empty() ? "" : " in module " + stack.name),
      "fill the tensor before its first use, read only the part that is filled, or allocate it with zeros"};
}

Cause from_outside(const Case& found) {
  const std::string value = found.value();
  const Birth& birth = found.birth;
  const std::string where = birth.key.empty() ? format("{}{}", found.element("element"), found.share())
                                              : format("element{}{}", subscript(birth.index), found.share());
  const std::string entry = birth.key.empty() ? birth.file : format("{} of {}", birth.key, birth.file);
  if (found.birth.kind == BirthKind::kUninitialised) {
    return {"uninitialised-memory",
            format("{} is {}: the memory was allocated here and read before it was written", where, value),
            "fill the tensor before its first use, or allocate it with zeros"};
  }
  if (found.birth.kind == BirthKind::kLiteral) {
    return {"nan-placeholder-used",
            format("this line puts {} in a tensor, and it was later used as a number", value),
            "mask the placeholders out before computing with them, or use the nan-aware reductions"};
  }
  if (!found.birth.operands.empty()) {
    return {"non-finite-argument", format("a plain number that {} was given is {}", found.site().op, value),
            "check the learning rate, weight or factor that this line uses, where it is computed"};
  }
  if (found.op_is({"parameter", "buffer"})) {
    return {
        "non-finite-weight",
        format("the {} {} was already {} when whynan first saw it, in element {}{}", found.site().op,
               found.stack().name, value, subscript(found.birth.index), found.share()),
        "create or load the model and its optimizer again, and watch the code that first trains or loads it"};
  }
  if (found.stack().role == Role::kLoading) {
    return {"non-finite-in-checkpoint",
            format("{} was already {} in {}", where, value, entry.empty() ? "the file" : entry),
            "load an earlier checkpoint, and watch the run that wrote this one"};
  }
  const Shape& index = found.birth.index;
  const std::string cell = index.size() == 2 ? format(", in row {}, column {}", index[0], index[1]) : "";
  return {std::isnan(found.birth.value) ? "nan-in-input" : "inf-in-input",
          format("{} was already {} when it entered the framework{}{}", where, value, cell,
                 entry.empty() ? "" : ", from " + entry),
          "clean, impute or drop the value where the data is prepared"};
}

Cause from_masks(const Case& found) {
  const OpTraits op = op_traits(found.site().op);
  const Health scores = found.birth.operands.empty() ? Health{} : found.birth.operands[0].health;
  if (op.is(op_flag::kNormalisesRow) && scores.has_pos_inf) {
    return {"mask-turned-nan",
            format("a score is +inf, so {} meets inf - inf{}; the infinity is a deliberate one, from {}",
                   found.site().op, found.share(), mask_places(found)),
            "mask with -inf, and apply the mask after any step that can change its sign"};
  }
  if (op.is(op_flag::kNormalisesRow | op_flag::kPicksLargest)) {
    const Shape& index = found.birth.index;
    return {"fully-masked-row",
            format("every score in {} is -inf, so {}; the -inf comes from {}",
                   index.empty() ? "a row" : "the row of element " + subscript(index),
                   op.is(op_flag::kPicksLargest) ? "the first is picked, though it is masked too"
                                                 : "it is normalised by 0/0",
                   mask_places(found)),
            "leave each row one visible entry, or mask with the type's most negative finite number and drop "
            "those rows"};
  }
  if (std::isinf(found.birth.value)) {
    return {"masked-value-in-loss",
            format("the loss includes an entry that {} made infinite", mask_places(found)),
            "leave masked entries out of the loss, and check that no target is among them"};
  }
  if (!found.site().inner_op.empty()) {
    const bool sums = found.op_is({"logsumexp", "logaddexp", "logcumsumexp"});
    return {"mask-turned-nan",
            format("{}{}; the infinity is a deliberate one, from {}",
                   sums ? format("every term of {} is -inf, so its slope is 0/0", found.site().op)
                        : format("the slope of {} is NaN at an infinite input", found.site().op),
                   found.share(), mask_places(found)),
            "apply the mask after this op, or mask with a large finite number"};
  }
  const std::string what = found.op_is({"mul"})          ? "0 × inf"
                           : found.op_is({"add", "sub"}) ? "inf - inf"
                           : found.op_is({"div"})        ? "inf / inf"
                                                         : found.site().op + " of an infinity";
  return {"mask-turned-nan",
          format("{} is NaN{}; the infinity is a deliberate one, from {}", what, found.share(),
                 mask_places(found)),
          "replace the masked entries with where or masked_fill before this op, or mask with a large finite "
          "number"};
}

Cause from_overflow(const Case& found) {
  const Birth& birth = found.birth;
  double largest = 0;
  for (const Evidence& operand : birth.operands) {
    largest = std::max(largest, operand.value ? std::abs(*operand.value) : operand.health.largest);
  }
  const bool knows_type = birth.dtype != DType::kUnknown;
  const std::string limit =
      knows_type ? format("{}'s limit of {}", type_name(found), number(info(birth.dtype).largest))
                 : "its type's limit";
  const bool knows_result = birth.true_value && std::isfinite(*birth.true_value);
  std::string why =
      format("{} of values up to {} passes {}{}", found.site().op, number(largest), limit, found.share());
  // A dump may hold only counts.
  if (largest == 0) why = format("the result of {} passes {}{}", found.site().op, limit, found.share());
  if (knows_result && std::abs(*birth.true_value) > info(birth.dtype).largest) {
    why = format("element {} of the result would be {}, past {}{}", subscript(birth.index),
                 number(*birth.true_value), limit, found.share());
    if (birth.index.empty())
      why = format("the result would be {}, past {}", number(*birth.true_value), limit);
  } else if (knows_result) {
    why = format("the result would be {}, but on values up to {} a step inside {} passes {}",
                 number(*birth.true_value), number(largest), found.site().op, limit);
  }
  const bool is_narrow = knows_type && info(birth.dtype).largest < threshold::kNarrowLimit;
  const std::string widen =
      is_narrow ? "compute this part in float32 or bfloat16" : "scale the inputs down, or compute in float64";
  if (found.sink.kind == SinkKind::kWrongZero) {
    return {"absorbed-overflow",
            format("{}; {} at {} then gives 0 in place of {}", why, found.journal.site(found.sink.site).op,
                   place(found.journal.stack_of(found.sink.site)),
                   found.sink.true_value ? number(*found.sink.true_value) : "a small number"),
            widen};
  }
  if (found.sink.kind == SinkKind::kSaturated) {
    return {"clamped-overflow", format("{}; it is then clamped, which hides the wrong value", why), widen};
  }
  if (found.growth)
    return {"divergence", why,
            "lower the learning rate, warm it up, clip the gradients, or normalise the inputs"};
  if (op_traits(found.site().op).is(op_flag::kExponential)) {
    return {"exp-overflow",
            largest == 0
                ? why
                : format("{} is {}{}, and exp passes {} above {}", found.element("the input"),
                         number(largest), found.share(), limit, number(std::log(info(birth.dtype).largest))),
            "subtract the maximum first, use logsumexp, softplus or sigmoid, or clamp the input"};
  }
  if (const Explanation& own = op_rule(found.site().op).overflow; !own.cause.empty())
    return fill_in(own, found, why);
  return {"overflow", why, widen};
}

bool is_dividend_zero(const Case& found) {
  if (found.birth.operands.empty()) return false;
  const Evidence& dividend = found.birth.operands[0];
  return dividend.value ? *dividend.value == 0
                        : dividend.health.knows(Health::kLargest) && dividend.health.largest == 0;
}

Cause from_division(const Case& found, const OpTraits& op) {
  const auto divisor = static_cast<size_t>(op.divisor);
  const bool is_half = found.birth.dtype == DType::kFloat16;
  if (found.site().phase == Phase::kOptimizer && is_half && found.op_is({"addcdiv", "div"})) {
    return {"adam-eps-underflow",
            format("the update divides by 0{}: in float16 a small squared gradient and an eps below 3e-08 "
                   "both round to 0",
                   found.share()),
            "keep the weights in float32 and use autocast, or use bfloat16, or raise eps to 1e-4"};
  }
  const bool is_scalar = found.birth.dtype != DType::kUnknown && divisor < found.birth.operands.size() &&
                         found.birth.operands[divisor].dtype == DType::kUnknown;
  const std::string zero = is_scalar ? "the divisor, a plain number, is 0"
                                     : format("{} is 0{}", found.element("the divisor"), found.share());
  const std::string fix =
      is_scalar ? "leave out the case in which that number is 0"
                : format("keep the divisor away from 0, as in {}, or leave the empty cases out first",
                         found.at_least(found.variable("divisor"), found.tiny()));
  if (found.is_nan() && found.producer(0) == "nansum") {
    return {"empty-reduction", format("every value is NaN{}, so the mean of the rest is 0/0", found.share()),
            "drop the rows or columns that hold no number, or give their mean a default with nan_to_num"};
  }
  const std::string source = underflow_of(found, divisor).append(lost_eps(found, divisor));
  // A complex number over 0 is NaN too.
  const bool is_complex = info(found.birth.dtype).kind == DTypeKind::kComplex;
  if (found.is_nan() && !found.op_is({"remainder", "fmod"}) && (!is_complex || is_dividend_zero(found))) {
    return {"zero-over-zero", format("{} and so is the dividend, and 0/0 is NaN{}", zero, source), fix};
  }
  return {"division-by-zero", format("{}, which gives {}{}", zero, found.value(), source), fix};
}

Cause from_logarithm(const Case& found) {
  const std::string& op = found.site().op;
  const std::string x = found.variable();
  const size_t operand = op == "xlogy" ? 1 : 0;
  const auto input_is = [&](std::string_view otherwise) {
    const std::optional<double> value = found.operand(operand);
    return format("{} is {}{}", found.element("the input"), value ? number(*value) : otherwise,
                  found.share());
  };
  if (found.birth.detail == BirthDetail::kFlag) {
    return {"log-of-zero", format("{}, where {} is not finite", input_is("0 or negative"), op),
            "check the sign of the input, and use " + found.at_least(x, found.tiny())};
  }
  if (found.is_nan()) {
    return {"log-of-negative", format("{}, which is outside the domain of {}", input_is("negative"), op),
            "check the sign and the units of the input; if rounding alone made it negative, clamp it"};
  }
  const std::string underflow = underflow_of(found, operand);
  const std::string clamp = "use " + found.at_least(x, op == "log1p" ? format("-1 + {}", found.margin())
                                                                     : std::string(found.tiny()));
  const std::string_view in_log_space =
      found.producer(0) == "linalg_det" ? "slogdet" : "log_softmax, logsigmoid or logsumexp";
  return {"log-of-zero",
          format("{}, where {} is infinite{}{}", input_is("0"), op, underflow,
                 op == "log" ? lost_eps(found, 0) : ""),
          underflow.empty() ? clamp + ", or leave those entries out"
                            : format("stay in log space with {}, or {}", in_log_space, clamp)};
}

Cause from_singularity(const Case& found) {
  const std::string& op = found.site().op;
  const OpRule& rule = op_rule(op);
  const bool is_nan = std::isnan(found.birth.value);
  const bool has_no_input = !found.birth.operands.empty() &&
                            found.birth.operands[0].health.knows(Health::kCount) &&
                            found.birth.operands[0].health.count == 0;
  if (is_nan && has_no_input) {
    return {"empty-reduction", format("{} has no element to work on", op),
            "skip the empty case, or sum and divide by a count that is at least 1"};
  }
  if (const Explanation& own = is_nan ? rule.nan : rule.pole; !own.cause.empty()) return fill_in(own, found);
  if (rule.traits.is(op_flag::kLogarithm)) return from_logarithm(found);
  if (rule.traits.is(op_flag::kDivides)) return from_division(found, rule.traits);
  const std::optional<double> value = found.operand(0);
  const std::string at = value ? format(" at the value {}", number(*value)) : "";
  return {is_nan ? "domain-error" : "pole",
          format("{} gave {}{} from finite inputs{}", op, found.value(), found.share(), at),
          format("check that the inputs are ones for which {} is defined, and keep them away from its "
                 "singular points",
                 op)};
}

Cause from_host_library(const Case& found) {
  const std::string_view what = found.birth.kind == BirthKind::kDomain ? "an invalid value"
                                : found.birth.kind == BirthKind::kPole ? "a division by zero"
                                                                       : "an overflow";
  return {"born-in-numpy",
          format("NumPy reported {} in {} here, and {} then entered the framework{}{}{}", what,
                 found.site().op, number(found.birth.value), found.birth.index.empty() ? "" : " at element ",
                 subscript(found.birth.index), found.share()),
          format("guard the input of {} on this line, or drop the values that fail it", found.site().op)};
}

Cause from_unrecorded_op(const Case& found) {
  const Stack& stack = found.stack();
  if (found.site().op == kUnknownOp) {
    return {"birth-not-recorded",
            format("{} first shows in {}, but the dump has no graph to say what op that is, or what it read",
                   found.value(), stack.name),
            format("look at {} in the model, or record again with watch_graph, which dumps the graph too",
                   stack.name)};
  }
  return {
      "birth-not-recorded",
      format("the birth is lost: {} first shows in the output of {}{}, and what led to it was not "
             "recorded. A circular "
             "buffer had dropped it, or it was not watched",
             found.value(), stack.name, stack.frames.empty() ? "" : " at " + place(stack)),
      "record again with circular_buffer_size=-1, every op watched, and each tape inside its tf.function"};
}

Cause from_compiled_code(const Case& found) {
  return {
      "compiled-code-only",
      format("the compiled code gave {}{}, but the same inputs are fine op by op: the compiler has fused, "
             "reordered or folded something",
             found.value(), found.share()),
      "run this part uncompiled or in a wider type, and look for a small constant or a cancellation that "
      "the compiler may fold away"};
}

Cause from_compiled_call(const Case& found) {
  return {
      "inside-compiled-code",
      format("the compiled code gave {}{}, and the op is not known: the call could not be run again op by "
             "op on the same values",
             found.value(), found.share()),
      "run again with backend=\"eager\" or TORCH_COMPILE_DISABLE=1, where every op is watched"};
}

Cause from_unchecked_op(const Case& found) {
  return {"born-in-unchecked-op",
          format("{} was first seen here{}; the op that made it was not checked, because of a filter or "
                 "--level sentinel",
                 found.value(), found.share()),
          "run again at the default level with no filter, from a checkpoint before this step"};
}

Cause from_unrepeated_op(const Case& found) {
  return {
      "did-not-recur",
      format("{} gave {}{}, but a replay of the step from the same inputs and random numbers did not. That "
             "points at a nondeterministic kernel, a race, memory that was changed outside torch, or faulty "
             "hardware",
             found.site().op, found.value(), found.share()),
      "run again from a checkpoint at the default level, with torch.use_deterministic_algorithms(True); if "
      "one machine keeps failing, test its memory"};
}

Cause from_unknown_rank(const Case& found) {
  return {"received-from-another-rank",
          format("{} arrived by {}{}, and no trace here says which rank sent it", found.value(),
                 found.site().op, found.share()),
          "give whynan explain the folders of all the job's machines, and run every rank under whynan"};
}

Cause from_refusal(const Case& found) {
  const Explanation& own = op_rule(found.site().op).nan;
  if (own.cause.empty()) {
    return {"domain-error", format("{} refused a matrix whose elements are all finite", found.site().op),
            "add a small multiple of the identity to the matrix, or compute in float64"};
  }
  return fill_in(own, found);
}

Cause cause_of_birth(const Case& found) {
  const BirthKind kind = found.birth.kind;
  if (is_finite_garbage(found.birth)) return from_finite_garbage(found);
  if (kind == BirthKind::kLiteral || kind == BirthKind::kExternal || kind == BirthKind::kUninitialised)
    return from_outside(found);
  if (found.site().phase == Phase::kInput) return from_host_library(found);
  if (found.site().op == kCompiledOp) return from_compiled_code(found);
  if (found.site().op == kCompiledCallOp) return from_compiled_call(found);
  if (!found.birth.masks.empty()) return from_masks(found);
  if (kind == BirthKind::kOverflow) return from_overflow(found);
  return found.site().inner_op.empty() ? from_singularity(found) : cause_in_derivative(found);
}

}  // namespace

Cause fill_in(const Explanation& explanation, const Case& found, std::string_view overflow) {
  using fmt::arg;
  const std::string x = found.variable();
  const std::optional<double> operand = found.operand(0);
  const bool divides = op_traits(found.site().op).divisor > 0;
  const auto fill = [&](std::string_view text) {
    return format(fmt::runtime(text), arg("op", found.site().op), arg("value", found.value()),
                  arg("share", found.share()), arg("overflow", overflow),
                  arg("operand", found.element(divides ? "the divisor" : "the input")),
                  arg("negative", operand ? number(*operand) : "negative"),
                  arg("exact", operand ? format("{:.9g}", *operand) : "out of range"), arg("x", x),
                  arg("tiny", found.tiny()), arg("margin", found.margin()),
                  arg("x_above_tiny", found.at_least(x, found.tiny())),
                  arg("x_above_margin", found.at_least(x, found.margin())),
                  arg("x_above_one", found.at_least(x, format("1 + {}", found.margin()))));
  };
  return {std::string(explanation.cause), fill(explanation.why), fill(explanation.fix)};
}

Cause cause_of(const Case& found) {
  if (found.birth.kind == BirthKind::kUnrecorded) return from_unrecorded_op(found);
  if (found.birth.kind == BirthKind::kUnchecked) return from_unchecked_op(found);
  if (found.birth.kind == BirthKind::kUnrepeated) return from_unrepeated_op(found);
  if (found.birth.kind == BirthKind::kReceived) return from_unknown_rank(found);
  if (found.birth.kind == BirthKind::kRefused) return from_refusal(found);
  Cause cause = cause_of_birth(found);
  word_for_caller(found, cause);
  if (found.reason == Reason::kScaleCollapse) {
    return {"loss-scale-collapse", cause.explanation + "; it recurs however low the loss scale goes",
            cause.fix};
  }
  if (found.sink.kind == SinkKind::kLatent) {
    return {"hidden-by-wider-arithmetic",
            cause.explanation + "; this processor hides it by computing in float32, and a GPU would not",
            cause.fix};
  }
  if (found.sink.kind == SinkKind::kErased) {
    return {"hidden-by-nan-to-num",
            cause.explanation +
                (found.sink.bad_elements > 0 && found.sink.bad_elements < found.sink.elements
                     ? format("; {} of {} elements are then replaced, so little of the data is left",
                              grouped(found.sink.bad_elements), grouped(found.sink.elements))
                     : "; every element is then replaced, so nothing of the data is left"),
            cause.fix};
  }
  const bool born_in_forward =
      found.site().phase != Phase::kBackward && found.site().phase != Phase::kOptimizer;
  if (born_in_forward && found.sink.through_derivative)
    return cause_through_derivative(found, std::move(cause));
  return cause;
}

}  // namespace whynan
