#include "whynan/blame/policy.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "whynan/base/thresholds.h"
#include "whynan/lineage/unwritten_memory.h"
#include "whynan/ops/op_rule.h"
#include "whynan/trace/sinks.h"

namespace whynan {
namespace {

using enum SinkKind;

// One arrival of a value at a sink.
struct Arrival {
  const Conduct& conduct;
  const Journal& journal;
  const Sink& sink;
  const Birth& birth;

  [[nodiscard]] const Stack& sink_stack() const { return journal.stack_of(sink.site); }
  [[nodiscard]] const Stack& birth_stack() const { return journal.stack_of(birth.site); }
  [[nodiscard]] OpTraits traits_of(uint32_t site) const { return op_traits(journal.site(site).op); }
  [[nodiscard]] bool has_intent(Intent intent) const { return sink.intent == intent && is_expected(sink); }
  // Where the sink does not count its bad elements, the birth's tensor stands for its own.
  [[nodiscard]] bool is_partial() const {
    return sink.bad_elements > 0 ? sink.bad_elements < sink.elements
                                 : sink.elements > 1 && birth.count < element_count(birth.shape);
  }
  [[nodiscard]] bool is_untrained_escape() const {
    return sink.kind == kEscape && !conduct.trained_on.contains(birth.id);
  }
};

bool is_in_skipped_step(const Arrival& it) {
  return !is_state(it.sink.kind) && it.conduct.is_in_skipped_step(it.sink, it.birth) &&
         it.conduct.follows_from_overflow(it.sink, it.birth);
}

bool is_scale_collapse(const Arrival& it) {
  return (it.sink.kind == kLoss || it.sink.kind == kGradient) && is_in_skipped_step(it) &&
         it.conduct.collapsing_steps.contains(it.sink.step.value_or(-1));
}

// A dump has no record of a loss scaler, but this is how one finds its scale.
bool is_scale_search_in_dump(const Arrival& it) {
  return it.journal.is_from_dump && (it.sink.kind == kEscape || it.sink.kind == kTest) && it.sink.tested &&
         it.sink.through_derivative && it.birth.kind == BirthKind::kOverflow;
}

// Such as a noise schedule. If the entry is ever read, it reaches a sink of its own.
bool is_pole_in_table(const Arrival& it) {
  const bool is_set_up = it.birth_stack().name.empty() && it.birth.step.value_or(0) == 0 &&
                         it.journal.site(it.birth.site).phase == Phase::kForward;
  const bool is_saved_buffer = it.sink.kind == kEscape && it.journal.site(it.sink.site).op == "save" &&
                               it.conduct.buffered.contains(it.birth.id);
  const bool is_table = it.sink.kind == kBuffer || is_saved_buffer;
  return is_table && it.birth.kind == BirthKind::kPole && std::isinf(it.sink.value) && !it.sink.spread &&
         it.is_partial() && is_set_up;
}

// The function made the value itself, with no model, as its way to meet a special case.
bool is_within_library_function(const Arrival& it) {
  const std::vector<Frame>& used = it.sink_stack().frames;
  const std::vector<Frame>& born = it.birth_stack().frames;
  const auto is_birthplace = [&](const Frame& frame) {
    return frame.library && frame.file == born[0].file && frame.function == born[0].function;
  };
  const auto in_library = std::find_if(used.begin(), used.end(), [](const Frame& f) { return !f.library; });
  return !born.empty() && std::any_of(used.begin(), in_library, is_birthplace);
}

// A ratio with nothing below it, or the exponential of a large loss, is infinite by right.
bool is_infinite_metric(const Arrival& it) {
  // What leaves an ONNX model is its answer, and no metric.
  if (it.sink.kind != kEscape || !std::isinf(it.sink.value) || it.sink_stack().runtime == Runtime::kOnnx)
    return false;
  // Nor is a tensor with nothing finite left in it.
  if (it.sink.elements > 1 && it.sink.bad_elements == it.sink.elements) return false;
  if (it.birth.kind == BirthKind::kOverflow)
    return element_count(it.birth.shape) == 1 && it.traits_of(it.birth.site).is(op_flag::kExponential);
  const auto underflowed = [&](const Evidence& operand) {
    return operand.value == 0.0 && it.traits_of(operand.producer).is(op_flag::kUnderflows);
  };
  return it.sink.elements > 1 ||
         std::none_of(it.birth.operands.begin(), it.birth.operands.end(), underflowed);
}

// The mean of nothing but missing values, a table of ratios whose gaps the program knows of, or a logged 0/0.
bool is_undefined_metric(const Arrival& it) {
  if (!it.is_untrained_escape() || it.sink.differentiable || it.sink.entered_layers) return false;
  const bool is_empty_mean =
      !it.birth.operands.empty() && it.journal.site(it.birth.operands[0].producer).op == "nansum";
  const bool is_known_gap = it.sink.tested && it.is_partial() && !it.sink.spread &&
                            it.traits_of(it.birth.site).is(op_flag::kDivides);
  // Such as a precision, before the model predicts any positive.
  const bool is_passing_ratio = it.birth.kind == BirthKind::kDomain && element_count(it.birth.shape) == 1 &&
                                it.traits_of(it.birth.site).divisor == 1 && it.journal.progress.trains &&
                                it.conduct.went_on(it.birth) && !it.conduct.has_stalled(it.birth);
  return is_empty_mean || is_known_gap || is_passing_ratio;
}

// A program may mean an undefined value, such as 0/0, to count as false. It never means an overflow to.
bool may_count_as_false(const Arrival& it) {
  if (it.sink.kind != kCompared) return false;
  if (!it.is_partial()) return it.sink.elements == 1;
  const bool is_lookup = it.traits_of(it.birth.site).is(op_flag::kLooksUp);
  return !it.sink.entered_layers && it.birth.kind != BirthKind::kOverflow && !is_lookup;
}

// A sampler or a search looks at each trial, drops a bad one, and tries again. It has no weights to spoil.
bool is_rejected_trial(const Arrival& it) {
  const Progress& progress = it.journal.progress;
  if (it.is_untrained_escape() && it.sink_stack().source.is_retried) return true;
  if (it.sink.kind != kLoss && it.sink.kind != kTest) return false;
  return !progress.has_optimizer && !it.conduct.has_harmed_state &&
         it.conduct.last_test >= it.sink.sequence && progress.last_finite_loss > it.sink.sequence;
}

// The program looked for the value, or a library complained of it, and no update came of it.
bool is_noticed(const Arrival& it) {
  if (it.sink.kind == kTest || it.sink.kind == kException) return true;
  if (it.sink.kind == kLoss) return it.conduct.turned_down.contains(it.birth.id);
  const Stack& stack = it.sink_stack();
  const bool is_like_a_loss = it.sink.elements == 1 && it.sink.differentiable;
  if (!it.is_untrained_escape() || !(it.sink.tested || is_like_a_loss || stack.source.is_tested))
    return false;
  // Only training has batches to skip, but any program may catch a library's complaint about its value.
  const bool is_complaint = it.sink.tested && !stack.frames.empty() && stack.frames.front().library;
  return it.journal.progress.trains || is_complaint || (it.conduct.is_live && is_like_a_loss);
}

// A NaN that a model is fed may mark a gap in the data, but not if it is all that the model answers.
bool is_answer_of_gaps(const Arrival& it) {
  return it.sink.kind == kEscape && it.sink.intent == Intent::kMarker &&
         it.sink_stack().runtime == Runtime::kOnnx && it.traits_of(it.birth.site).is(op_flag::kIntroduces) &&
         it.sink.bad_elements > 0 && !it.is_partial();
}

struct Rule {
  std::string_view name;
  bool (*applies)(const Arrival&);
  Severity severity;
  std::string_view excuse;
  Reason reason = Reason::kNone;
};

constexpr Severity kHarmless = Severity::kNone;
constexpr Severity kDoubtful = Severity::kWarning;
constexpr Severity kHarmful = Severity::kFault;
using It = const Arrival&;

constexpr auto kRules = std::to_array<Rule>({
    // What the program meant.
    {"silenced", [](It it) { return it.has_intent(Intent::kSilenced); }, kHarmless,
     "its line is marked `whynan: ignore`"},
    {"mask", [](It it) { return it.has_intent(Intent::kMask); }, kHarmless, "a deliberate value"},
    {"computed-mask", [](It it) { return it.has_intent(Intent::kComputedMask); }, kHarmless,
     "a -inf that is kept as it was made, as a mask is"},
    {"answer-of-gaps", is_answer_of_gaps, kDoubtful},
    {"marker", [](It it) { return is_expected(it.sink); }, kHarmless,
     "a placeholder that nothing has computed with"},
    {"passed-on", [](It it) { return it.sink.kind == kHandoff || it.sink.kind == kSent; }, kHarmless,
     "it went to another process, and is judged there"},
    // For all that this rank knows before the job has ended, it is a marker or a mask.
    {"sender-unknown",
     [](It it) {
       return it.conduct.is_live && it.birth.kind == BirthKind::kReceived && it.sink.kind != kLoss &&
              !it.sink.through_derivative;
     },
     kHarmless, "it came from another rank"},

    // Fresh memory reads as 0, which may be just what the program needs.
    {"finite-garbage", [](It it) { return is_finite_garbage(it.birth); }, kDoubtful},

    // Loss scalers.
    {"scale-collapse", is_scale_collapse, kHarmful, "", Reason::kScaleCollapse},
    {"skipped-by-scaler", is_in_skipped_step, kHarmless, "the loss scaler skipped the step"},
    {"scaler-in-dump", is_scale_search_in_dump, kHarmless,
     "an overflow of gradients that the program tests for"},

    {"unread-table-entry", is_pole_in_table, kHarmless, "an entry of a table that was never read"},

    // Values that vanish in an op.
    {"library-special-case", [](It it) { return it.sink.kind == kErased && is_within_library_function(it); },
     kHarmless, "a library function made it and replaced it"},
    {"gaps-filled",
     [](It it) {
       return it.sink.kind == kErased && it.sink.bad_elements > 0 &&
              static_cast<double>(it.sink.bad_elements) <
                  threshold::kErasedShare * static_cast<double>(it.sink.elements);
     },
     kHarmless, "the program replaces it"},
    {"hidden",
     [](It it) { return it.sink.kind == kErased || it.sink.kind == kSaturated || it.sink.kind == kLatent; },
     kDoubtful},
    {"tie", [](It it) { return it.sink.kind == kDecision && !std::isnan(it.sink.value); }, kDoubtful},
    // It may stand for a log-probability of -inf.
    {"flag-decides", [](It it) { return it.sink.kind == kDecision && it.birth.detail == BirthDetail::kFlag; },
     kDoubtful},

    // Comparisons, which are false for NaN.
    {"filtered",
     [](It it) {
       return it.sink.kind == kFiltered ||
              (it.sink.kind == kCompared &&
               (it.sink.tested || it.conduct.filtered_sites.contains(it.birth.site)));
     },
     kHarmless, "a comparison is used to leave it out"},
    {"ends-loop", [](It it) { return it.sink.kind == kCompared && ends_loop(it.journal, it.sink); },
     kHarmful},
    {"fails-a-condition",
     [](It it) {
       return it.sink.kind == kCompared && it.sink.elements == 1 && !it.sink.entered_layers &&
              !it.journal.progress.has_optimizer && !it.sink.recurs;
     },
     kHarmless, "it only made a condition false"},
    {"counted-as-false", may_count_as_false, kDoubtful},

    // Results.
    {"dropped",
     [](It it) {
       const SourceFacts& source = it.sink_stack().source;
       return it.sink.kind == kEscape && source.is_dropped && !source.is_used && it.is_partial();
     },
     kHarmless, "the program leaves it out"},
    {"log-probability",
     [](It it) { return is_infinite_metric(it) && it.sink.elements > 1 && it.sink.value < 0; }, kHarmless,
     "-inf among results in log space"},
    {"infinite-metric", is_infinite_metric, kDoubtful, "", Reason::kInfiniteMetric},
    {"partly-dropped",
     [](It it) {
       const SourceFacts& source = it.sink_stack().source;
       // A single number that the program tests is a batch that it may skip, which later rules judge.
       const bool is_one_of_many = it.sink.elements == 1 && !(source.is_tested && it.journal.progress.trains);
       return it.is_untrained_escape() && source.is_dropped && (it.is_partial() || is_one_of_many);
     },
     kDoubtful},
    {"undefined-metric", is_undefined_metric, kDoubtful},
    {"library-set-up",
     [](It it) {
       return it.is_untrained_escape() && it.birth_stack().name.empty() && !it.sink.entered_layers &&
              !it.sink.differentiable && is_within_library_function(it);
     },
     kDoubtful},

    // Values that the program has noticed.
    {"rejected-trial", is_rejected_trial, kDoubtful, "", Reason::kSkippedBatch},
    {"stalled", [](It it) { return is_noticed(it) && it.conduct.has_stalled(it.birth); }, kHarmful, "",
     Reason::kStalled},
    {"skipped-batch", [](It it) { return is_noticed(it) && it.conduct.went_on(it.birth); }, kDoubtful, "",
     Reason::kSkippedBatch},

    {"unseen-use", [](It it) { return it.sink.kind == kUnknown; }, kDoubtful},
    {"unknown-sink", [](It it) { return it.sink.kind > kFiltered; }, kDoubtful},
});

}  // namespace

bool ends_loop(const Journal& journal, const Sink& sink) {
  return journal.stack_of(sink.site).source.is_loop_test ||
         op_traits(journal.site(sink.site).op).is(op_flag::kEndsLoop);
}

Judgement Policy::judge(const Sink& sink, const Birth& birth) const {
  const Arrival arrival{conduct_, conduct_.journal, sink, birth};
  for (const Rule& rule : kRules) {
    if (rule.applies(arrival)) return {rule.severity, rule.reason, rule.name, rule.excuse};
  }
  return {Severity::kFault};
}

std::vector<std::string_view> Policy::rule_names() {
  std::vector<std::string_view> names;
  for (const Rule& rule : kRules) names.push_back(rule.name);
  return names;
}

}  // namespace whynan
