#include "whynan/analysis/severity.h"

#include <algorithm>
#include <cmath>

#include "whynan/analysis/source_text.h"
#include "whynan/ops/op_rule.h"

namespace whynan {
namespace {

using enum SinkKind;

// A scale has collapsed once it is below 1, after at least this fall.
constexpr double kCollapseFactor = 256;
// No scale cures an overflow in the forward pass: this many steps of it in a row are a fault.
constexpr size_t kForwardOverflowSteps = 4;
// Skipping this many batches with no update between them is no longer training.
constexpr size_t kStalledBatches = 10;

// With no updates to count, a program has gone on if it ran this many more ops.
constexpr uint64_t kOpsToGoOn = 100;

bool is_state(SinkKind kind) { return kind == kWeight || kind == kOptimizerState || kind == kBuffer; }

// A constructor's table, such as a noise schedule, may have a pole at an entry that is never read.
bool is_pole_in_table(const Journal& journal, const Sink& sink, const Birth& birth) {
  const Stack& stack = journal.stack_of(birth.site);
  const auto is_constructor = [](const Frame& frame) { return frame.function == "__init__"; };
  return birth.kind == BirthKind::kPole && std::isinf(sink.value) && !sink.spread && sink.elements > 1 &&
         birth.count < element_count(birth.shape) && stack.name.empty() &&
         std::any_of(stack.frames.begin(), stack.frames.end(), is_constructor);
}

// Whether the library function that replaced a value had made it too, as its way to find a special case.
bool is_librarys_own(const Journal& journal, const Sink& sink, const Birth& birth) {
  const std::vector<Frame>& erased = journal.stack_of(sink.site).frames;
  const std::vector<Frame>& born = journal.stack_of(birth.site).frames;
  return !erased.empty() && !born.empty() && erased[0].library && erased[0].file == born[0].file &&
         erased[0].function == born[0].function;
}

}  // namespace

Judge::Judge(const Journal& journal, bool live) : journal_(journal), live_(live || journal.is_running) {
  for (const LossScale& scale : journal.loss_scales) {
    if (scale.skipped) skipped_steps_.insert(scale.step);
  }
  std::set<uint64_t> kept;
  std::map<uint64_t, int64_t> loss_steps;
  for (const Sink& sink : journal.sinks) {
    const auto birth = journal.births.find(sink.birth);
    if (birth == journal.births.end()) continue;
    const int64_t step = sink.step.value_or(0);
    if (sink.kind == kWrongZero) first_wrong_zero_.try_emplace(step, sink.sequence);
    if (sink.kind == kLoss) {
      trained_on_.insert(sink.birth);
      loss_steps[sink.birth] = step;
    }
    // The gradients were taken, but the program looked at them before any update.
    const auto loss = loss_steps.find(sink.birth);
    const bool is_in_time =
        loss != loss_steps.end() && (loss->second == step || skipped_steps_.contains(loss->second));
    if (sink.kind == kTest && is_in_time && !kept.contains(sink.birth) && trained_on_.erase(sink.birth) != 0)
      turned_down_.insert(sink.birth);
    if (is_state(sink.kind) || sink.kind == kGradient) {
      kept.insert(sink.birth);
      if (turned_down_.erase(sink.birth) != 0) trained_on_.insert(sink.birth);
    }
    first_sinks_.try_emplace(birth->second.site, &sink);
    if (step >= journal.progress.steps) births_since_last_update_[birth->second.site].insert(sink.birth);
  }
  find_collapse();
}

void Judge::find_collapse() {
  // The fall starts after the last time that the scale rose.
  std::vector<LossScale> fall;
  for (const LossScale& scale : journal_.loss_scales) {
    if (!scale.skipped) continue;
    if (!fall.empty() && scale.scale >= fall.back().scale && scale.step != fall.back().step) fall.clear();
    fall.push_back(scale);
    if (scale.scale >= 1 || scale.scale * kCollapseFactor > fall.front().scale) continue;
    // The first skips of a run only find the scale, if good steps follow them.
    auto first = fall.begin();
    while (first != fall.end() && first->step == first - fall.begin()) ++first;
    for (auto skip = first == fall.end() ? fall.begin() : first; skip != fall.end(); ++skip) {
      collapsing_steps_.insert(skip->step);
    }
    break;
  }

  std::set<int64_t> forward_steps;
  for (const Sink& sink : journal_.sinks) {
    if (sink.kind == kLoss && sink.step && skipped_steps_.contains(*sink.step))
      forward_steps.insert(*sink.step);
  }
  std::vector<int64_t> streak;
  for (const int64_t step : forward_steps) {
    if (!streak.empty() && step != streak.back() + 1) streak.clear();
    streak.push_back(step);
    const bool is_whole_run = !live_ && std::ssize(streak) == journal_.progress.steps;
    if (streak.size() == kForwardOverflowSteps || is_whole_run)
      collapsing_steps_.insert(streak.begin(), streak.end());
  }
}

bool Judge::is_in_skipped_step(const Sink& sink, const Birth& birth) const {
  const int64_t born = birth.step.value_or(-1);
  const bool undecided = live_ && !journal_.loss_scales.empty() && born >= journal_.progress.steps;
  return undecided || skipped_steps_.contains(born) || skipped_steps_.contains(sink.step.value_or(-1));
}

bool Judge::follows_from_overflow(const Sink& sink, const Birth& birth) const {
  const auto zero = first_wrong_zero_.find(sink.step.value_or(0));
  const auto elsewhere = journal_.born_elsewhere.find(birth.id);
  // A value whose sender is unknown gets the benefit of the doubt: that rank has a verdict of its own.
  // So does one whose birth nobody saw.
  return birth.kind == BirthKind::kOverflow || birth.kind == BirthKind::kUnchecked ||
         birth.kind == BirthKind::kReceived ||
         (elsewhere != journal_.born_elsewhere.end() && elsewhere->second.follows_overflow) ||
         (zero != first_wrong_zero_.end() && zero->second < birth.sequence);
}

Judgement Judge::weigh_guarded(const Birth& birth) const {
  const Progress& progress = journal_.progress;
  const Sink& first = *first_sinks_.at(birth.site);
  const auto recent = births_since_last_update_.find(birth.site);
  const bool stalled = progress.trains && recent != births_since_last_update_.end() &&
                       recent->second.size() >= kStalledBatches;
  const bool went_on =
      live_ || (progress.trains ? first.step.value_or(0) < progress.steps
                                : first.sequence + kOpsToGoOn < static_cast<uint64_t>(progress.ops));
  if (went_on && !stalled) return {Severity::kWarning, Circumstance::kSkippedBatch};
  return {Severity::kFault, stalled ? Circumstance::kStalled : Circumstance::kNone};
}

// A ratio with nothing below it, or the exponential of a large loss, is infinite by right.
bool Judge::is_doubtful_infinity(const Sink& sink, const Birth& birth) const {
  if (birth.kind == BirthKind::kOverflow) {
    return element_count(birth.shape) == 1 &&
           op_traits(journal_.site(birth.site).op).is(op_flag::kExponential);
  }
  const auto underflowed = [&](const Evidence& operand) {
    return operand.value == 0.0 && op_traits(journal_.site(operand.producer).op).is(op_flag::kUnderflows);
  };
  return sink.elements > 1 || std::none_of(birth.operands.begin(), birth.operands.end(), underflowed);
}

Judgement Judge::weigh_escape(const Sink& sink, const Birth& birth) const {
  const Stack& stack = journal_.stack_of(sink.site);
  const bool leaves_some = birth.count < element_count(birth.shape);
  if (sink.elements > 1 && (skips_non_finite(stack) || (leaves_some && filters_non_finite(stack))))
    return {Severity::kNone, Circumstance::kHandled};
  // What leaves an ONNX model is its answer, and no metric.
  if (std::isinf(sink.value) && stack.runtime != Runtime::kOnnx && is_doubtful_infinity(sink, birth)) {
    const bool is_log_space = sink.elements > 1 && sink.value < 0;
    return {is_log_space ? Severity::kNone : Severity::kWarning, Circumstance::kInfiniteMetric};
  }
  const bool looks_like_a_loss = sink.elements == 1 && sink.differentiable;
  if (!trained_on_.contains(birth.id) && (sink.tested || looks_like_a_loss || tests_non_finite(stack))) {
    // Only training has batches to skip, but any program may catch a library's complaint about its value.
    const bool is_complaint = sink.tested && !stack.frames.empty() && stack.frames.front().library;
    if (journal_.progress.trains || is_complaint || (live_ && looks_like_a_loss)) return weigh_guarded(birth);
  }
  return {Severity::kFault};
}

Judgement Judge::weigh(const Sink& sink, const Birth& birth) const {
  if (sink.standing != Standing::kComputed) return {};
  // For all that this rank knows, it is a marker or a mask.
  if (live_ && birth.kind == BirthKind::kReceived && sink.kind != kLoss && !sink.through_derivative)
    return {};
  if (!is_state(sink.kind) && is_in_skipped_step(sink, birth) && follows_from_overflow(sink, birth)) {
    const bool collapses = collapsing_steps_.contains(sink.step.value_or(-1));
    if (collapses && (sink.kind == kLoss || sink.kind == kGradient))
      return {Severity::kFault, Circumstance::kScaleCollapse};
    return {Severity::kNone, Circumstance::kPardoned};
  }
  if ((sink.kind == kBuffer || sink.kind == kEscape) && is_pole_in_table(journal_, sink, birth)) return {};
  if (sink.kind == kErased && is_librarys_own(journal_, sink, birth))
    return {Severity::kNone, Circumstance::kHandled};
  switch (sink.kind) {
    case kLoss:
      return turned_down_.contains(birth.id) ? weigh_guarded(birth) : Judgement{Severity::kFault};
    case kWeight:
    case kOptimizerState:
    case kBuffer:
    case kGradient:
    case kWrongZero:
    case kCrash:
      return {Severity::kFault};
    case kDecision:
      return {std::isnan(sink.value) ? Severity::kFault : Severity::kWarning};
    case kEscape:
      return weigh_escape(sink, birth);
    case kTest:
    case kException:
      return weigh_guarded(birth);
    case kHandoff:
    case kSent:
      return {};
    default:  // erased, saturated, latent, or of a kind that a later release added
      return {Severity::kWarning};
  }
}

}  // namespace whynan
