#include "whynan/blame/story.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>
#include <utility>

#include "whynan/blame/phrases.h"
#include "whynan/blame/user_terms.h"
#include "whynan/lineage/unwritten_memory.h"
#include "whynan/ops/op_rule.h"

namespace whynan {
namespace {

using fmt::format;
using enum SinkKind;

bool is_collective(const Site& site) { return op_traits(site.op).is(op_flag::kExchanges); }

// The function that the user's line called, where a library ran the op; else the op.
std::string called(const Journal& journal, uint32_t site) {
  const Stack& stack = journal.stack_of(site);
  if (is_collective(journal.site(site))) return journal.site(site).op;
  if (stack.runtime != Runtime::kTorch) {
    const std::string& op = journal.site(site).op;
    if (!stack.names_node() || stack.name.empty()) return op == kUnknownOp ? "a result" : op;
    return journal.site(site).inner_op.empty() ? stack.name : "backward of " + stack.name;
  }
  const Frame* own = stack.user_frame();
  const auto is_forward = [](const Frame& frame) { return frame.function == "forward"; };
  if (std::any_of(stack.frames.data(), own, is_forward)) return journal.site(site).op;
  for (const Frame* frame = own; frame != nullptr && frame != stack.frames.data();) {
    const std::string& function = (--frame)->function;
    const bool is_plumbing = function.starts_with('_') || function.starts_with('<') ||
                             function == "wrapper" || function == "decorate_context" || function == "inner";
    if (!is_plumbing) return function;
  }
  return journal.site(site).op;
}

std::string formula(const Journal& journal, const Hop& hop) {
  const Site& site = journal.site(hop.site);
  const std::string& op = site.inner_op.empty() ? site.op : site.inner_op;
  const char* sign = op == "mul" ? "×" : op == "div" ? "/" : op == "add" ? "+" : op == "sub" ? "-" : nullptr;
  if (sign == nullptr || hop.operands.size() < 2)
    return format("{} in {}", number(hop.value), called(journal, hop.site));
  const auto term = [](double value) { return std::isinf(value) ? "inf" : number(value); };
  const bool adds = op == "add" || op == "sub";
  if (adds) return "inf - inf = NaN";
  const bool swaps = op == "mul" && hop.operands[1] == 0;
  return format("{} {} {} = NaN", term(hop.operands[swaps ? 1 : 0]), sign, term(hop.operands[swaps ? 0 : 1]));
}

std::string tensors_hit(const Sink& sink, std::string_view noun) {
  if (sink.tensors_hit > 1 && sink.tensors_hit == sink.tensors)
    return format("all {}", counted(sink.tensors, noun));
  if (sink.tensors_hit > 1) return format("{} of {}", sink.tensors_hit, counted(sink.tensors, noun));
  return sink.name.empty() ? format("a {}", noun) : format("{} {}", noun, sink.name);
}

std::string_view buffer_noun(const Journal& journal, const Sink& sink) {
  return journal.stack_of(sink.site).runtime == Runtime::kTensorFlow ? "variable" : "buffer";
}

std::string destination(const Journal& journal, const Sink& sink) {
  switch (sink.kind) {
    case kLoss:
      return "the loss";
    case kWeight:
      return tensors_hit(sink, "weight");
    case kOptimizerState:
      return tensors_hit(sink, "state tensor");
    case kBuffer:
      return tensors_hit(sink, buffer_noun(journal, sink));
    case kGradient:
      return tensors_hit(sink, "gradient");
    case kWrongZero:
      return format("0 in {}", called(journal, sink.site));
    case kDecision:
    case kCompared:
      return journal.site(sink.site).op;
    default:
      return called(journal, sink.site);
  }
}

std::string harm_done(const Case& found, const Sink& sink) {
  const bool is_flag = found.birth.detail == BirthDetail::kFlag;
  const std::string value = is_flag ? "NaN or infinite" : std::isnan(sink.value) ? "NaN" : "infinite";
  const std::string noun = is_flag                  ? "a NaN or an infinity"
                           : std::isnan(sink.value) ? "a NaN"
                                                    : "an infinity";
  if (found.birth.kind == BirthKind::kRefused) return "a factorisation raised an exception";
  if (is_finite_garbage(found.birth)) {
    return format("memory that was never written {}", sink.kind == kLoss     ? "reached the loss"
                                                      : sink.kind == kWeight ? "reached the weights"
                                                      : sink.kind == kDecision
                                                          ? "decided an index or a sample"
                                                          : "reached a result");
  }
  switch (found.reason) {
    case Reason::kScaleCollapse:
      return "the loss scaler kept skipping updates, beginning";
    case Reason::kSkippedBatch:
      return format("the program met {} and went on without it", noun);
    case Reason::kStalled:
      return format("the program met {} in batch after batch, beginning", noun);
    case Reason::kInfiniteMetric:
      return "a result was infinite";
    default:
      break;
  }
  switch (sink.kind) {
    case kLoss:
      return "the loss became " + value;
    case kWeight:
      return "the weights became " + value;
    case kOptimizerState:
      return "the optimizer's state became " + value;
    case kBuffer:
      return format("a {} became {}", buffer_noun(found.journal, sink), value);
    case kGradient:
      return "the gradients became " + value;
    case kDecision:
      if (!op_traits(found.journal.site(sink.site).op).is(op_flag::kDecides | op_flag::kCasts))
        return noun + " was turned into an arbitrary number";
      return noun + (op_traits(found.journal.site(sink.site).op).is(op_flag::kCasts)
                         ? " was cast to an integer"
                         : " decided an index or a sample");
    case kCompared:
      return noun + (ends_loop(found.journal, sink) ? " ended a loop" : " decided a comparison");
    case kWrongZero:
      return "an overflow became a wrong zero";
    case kErased:
      return sink.bad_elements > 0 && sink.bad_elements < sink.elements
                 ? "nearly all of a tensor was replaced"
                 : "a wholly non-finite tensor was replaced";
    case kSaturated:
      return "an overflow was clamped";
    case kUnknown:
      return noun + " went into code that whynan cannot see into";
    case kLatent:
      return "a result would be wrong in true float16";
    case kTest:
      return "the program's own test found " + noun;
    case kException:
    case kCrash:
      return noun + " raised an exception";
    default:
      return "a result was " + value;
  }
}

std::vector<Stop> path_of(const Case& found, const Sink& sink) {
  const Journal& journal = found.journal;
  std::vector<Stop> path{{found.birth.kind == BirthKind::kRefused ? "an error"
                          : is_finite_garbage(found.birth)        ? "unwritten memory"
                                                                  : found.value()}};
  const Stop end = stop_at(journal.stack_of(sink.site), destination(journal, sink));
  Stop previous = stop_at(found.stack(), "");
  bool was_nan = std::isnan(found.birth.value);
  Phase phase = found.site().phase;
  int passed = 0;
  for (const Hop& hop : sink.path) {
    const Site& site = journal.site(hop.site);
    const bool turns_nan = std::isnan(hop.value) && !std::exchange(was_nan, std::isnan(hop.value));
    const bool turns_phase = std::exchange(phase, site.phase) != site.phase;
    const bool enters_backward = turns_phase && site.phase == Phase::kBackward && !is_collective(site);
    Stop stop = stop_at(journal.stack_of(hop.site), turns_nan         ? formula(journal, hop)
                                                    : enters_backward ? "backward of " + site.op
                                                                      : called(journal, hop.site));
    const auto is_on_line = [&](const Stop& other) {
      return other.line == stop.line && other.file == stop.file;
    };
    // Besides the turning points, one stop shows which way the value went.
    const bool is_new = !is_on_line(previous) && !is_on_line(end);
    if (!turns_nan && !enters_backward && !is_collective(site) &&
        !(is_new && (turns_phase || (path.size() == 1 && passed++ == 0))))
      continue;
    path.push_back(previous = stop);
  }
  path.push_back(end);
  return path;
}

// A loader knows no module, and on a thread of its own no line of the program's. The first use knows both.
void add_first_use(const Case& found, Finding& finding) {
  const auto use = std::ranges::find_if(
      found.sink.path, [&](const Hop& hop) { return !found.journal.stack_of(hop.site).name.empty(); });
  if (use == found.sink.path.end() || !finding.stack.name.empty()) return;
  const Stack& stack = found.journal.stack_of(use->site);
  if (stack.names_node()) return;
  finding.explanation += "; it was first used by the module " + stack.name;
  if (std::ranges::all_of(finding.stack.frames, &Frame::library)) finding.stack = stack;
}

}  // namespace

Stop stop_at(const Stack& stack, std::string text) {
  const Frame* frame = stack.user_frame();
  return frame != nullptr ? Stop{std::move(text), frame->file, frame->line} : Stop{std::move(text)};
}

std::string reproducer_of(const Trace& trace, const std::string& process, const Birth& birth) {
  const auto& reproducers = trace.journals.at(process).reproducers;
  const auto found = reproducers.find(birth.id);
  // The reader is told to run it, so a trace may name nothing outside its own folder.
  if (found == reproducers.end() || found->second.find_first_of("/.") != std::string::npos) return "";
  const auto home = trace.homes.find(process);
  for (const char* name : {"repro.py", "README.txt"}) {
    const auto path = (home != trace.homes.end() ? home->second : trace.folder) / found->second / name;
    if (std::error_code error; exists(path, error)) return path.string();
  }
  return "";
}

void add_rows(Finding& finding) {
  constexpr size_t kMaxRows = 1 << 16;
  const auto path = std::filesystem::path(finding.reproducer).replace_filename(kRowsFile);
  if (std::error_code error; finding.reproducer.empty() || !is_regular_file(path, error)) return;
  std::ifstream file(path);
  file.ignore(kMaxRows, '\n');
  int64_t row = 0;
  int64_t index = 0;
  char comma = 0;
  while (finding.rows.size() < kMaxRows && file >> row >> comma >> index) {
    finding.rows.push_back(row);
    finding.dataset_indices.push_back(index);
  }
}

int sink_rank(SinkKind kind) {
  if (kind == kWrongZero) return -1;
  constexpr std::array kGravest = {kWeight, kBuffer, kLoss, kCrash};
  return static_cast<int>(kGravest.end() - std::find(kGravest.begin(), kGravest.end(), kind));
}

Finding tell(const Case& found, const Sink& worst, Severity severity) {
  const Site& site = found.site();
  const Progress& progress = found.journal.progress;
  Cause cause = cause_of(found);
  Finding finding{.severity = severity,
                  .cause = std::move(cause.name),
                  .op = site.op,
                  .phase = site.phase,
                  .step = progress.trains ? found.birth.step : std::nullopt,
                  .rank = found.journal.process.rank,
                  .stack = found.stack(),
                  .harm = harm_done(found, worst),
                  .explanation = std::move(cause.explanation),
                  .fix = std::move(cause.fix),
                  .inferred = found.birth.inferred || found.sink.inferred,
                  .birth = found.birth,
                  .path = path_of(found, found.sink.kind == kLoss ? found.sink : worst),
                  .growth = found.growth};
  if (found.sink.kind == kLoss && worst.kind != kLoss) {
    finding.path.push_back(stop_at(found.journal.stack_of(worst.site), destination(found.journal, worst)));
  }
  if (found.birth.kind == BirthKind::kExternal && found.birth.operands.empty()) {
    finding.op = found.stack().role == Role::kLoading ? "load" : "input";
    finding.phase = Phase::kInput;
    if (found.stack().role == Role::kLoading) add_first_use(found, finding);
  }
  if (found.birth.kind == BirthKind::kUnrecorded) {
    // The op where the value was first seen did not make it. With no graph, its node is all there is to go
    // by.
    finding.stack = {.name = site.op == kUnknownOp ? finding.stack.name : ""};
    finding.op = kUnknownOp;
    finding.step.reset();
  }
  // Work on a gradient that never leads to an update, such as a saliency map, is no optimizer.
  if (finding.phase == Phase::kOptimizer && progress.steps == 0 && found.stack().role != Role::kOptimizer) {
    finding.phase = Phase::kForward;
  }
  // A value that went on through the model's layers is a fault of the forward pass, whichever rows the loss
  // kept.
  const bool only_in_derivative = found.sink.through_derivative && !found.sink.entered_layers;
  if (only_in_derivative && site.phase != Phase::kInput && finding.phase != Phase::kOptimizer) {
    finding.phase = Phase::kBackward;
  }
  if (progress.trains && worst.step)
    finding.harm += format(" at step {}", shown_step(found.journal, *worst.step));
  if (found.growth) {
    const Growth& growth = *found.growth;
    const Stack& first = found.journal.stack_of(growth.site);
    finding.explanation += format(
        "; magnitudes had been growing since step {}, first in {} at {}{}: from {} to {} by step {}",
        shown_step(found.journal, growth.first_step), found.journal.site(growth.site).op, model_place(first),
        first.name.empty() ? "" : (first.names_node() ? ", node " : " in module ") + first.name,
        number(growth.from), number(growth.to), shown_step(found.journal, growth.last_step));
  }
  finding.chart_step = chart_step_of(found.journal, finding.step);
  return finding;
}

}  // namespace whynan
