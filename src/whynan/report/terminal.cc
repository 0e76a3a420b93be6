#include "whynan/report/terminal.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "whynan/analysis/precision/precision.h"
#include "whynan/base/escape_controls.h"
#include "whynan/blame/phrases.h"
#include "whynan/blame/user_terms.h"
#include "whynan/report/terminal_post_mortem.h"
#include "whynan/report/terminal_tables.h"

namespace whynan {
namespace {

using fmt::format;
using namespace terminal;

std::string what_ran(const std::string& op, Phase phase, const Stack& stack) {
  std::string text = phase == Phase::kBackward && op != "input" && op != "load" ? "backward of " + op : op;
  if (phase == Phase::kOptimizer) text += ", in the update";
  if (!stack.name.empty()) text += (stack.names_node() ? ", node " : ", in module ") + stack.name;
  return text;
}

std::string place_if_known(const Stack& stack) {
  return stack.frames.empty() ? "" : model_place(stack) + "  ";
}

std::string stop_text(const Stop& stop) {
  return stop.file.empty() ? stop.text : format("{} ({})", stop.text, place(stop.file, stop.line));
}

std::optional<int64_t> step_shown(const Finding& finding) {
  return finding.chart_step ? finding.chart_step : finding.step;
}

std::string first_few(const Shape& numbers) {
  constexpr size_t kMost = 12;
  const auto shown = std::span(numbers).first(std::min(numbers.size(), kMost));
  return format("{}{}", fmt::join(shown, ", "),
                numbers.size() > kMost ? format(" and {} more", numbers.size() - kMost) : "");
}

class Page {
 public:
  Page(const Report& report, const TerminalOptions& options) : report_(report), options_(options) {}

  std::string render() {
    // The verdict comes last, where a long table cannot push it off the screen.
    if (report_.tensors && report_.subject != Subject::kRun)
      text_ += tensor_lines(*report_.tensors, report_.subject, options_.colour);
    if (report_.precision) text_ += precision_lines(*report_.precision, options_.colour);
    if (report_.precision && !report_.precision->ranking && report_.subject == Subject::kRun) {
      text_ += format("to rank the modules by their rounding error too: whynan run --as {} …\n\n",
                      info(report_.precision->target).name);
    }
    report_.subject == Subject::kRun ? add_run() : add_check();
    for (const std::string& error : report_.errors) styled_row("error", styled(kRed, error));
    return std::move(text_);
  }

 private:
  void add_run() {
    const bool is_healthy = report_.verdict == Verdict::kHealthy;
    is_healthy ? add_healthy_line() : add_findings();
    if (options_.show_ignored) {
      for (const Ignored& source : report_.ignored) add_ignored(source);
    } else if (!is_healthy && !report_.ignored.empty()) {
      row("ignored", counted(std::ssize(report_.ignored), "harmless source") + " (--show-ignored)");
    }
    if (is_healthy) return;
    for (const Gap& gap : report_.unwatched) row("unwatched", gap_text(gap));
    if (!report_.cut_short.empty()) row("note", "the run was cut short: " + report_.cut_short);
    if (report_.is_running) row("note", "the run is still going");
    row("trace", report_.trace + thinned());
  }

  [[nodiscard]] std::string thinned() const {
    if (report_.thinned_events == 0) return "";
    return format(" ({} thinned)", counted(report_.thinned_events, "old event"));
  }

  // A scan or a diff.
  void add_check() {
    if (report_.verdict == Verdict::kHealthy) {
      add_headline(kGreen, "healthy", report_.summary);
    } else if (report_.verdict == Verdict::kUnchecked) {
      add_headline(kYellow, "UNCHECKED", report_.summary);
      if (!report_.findings.empty()) row("warning", report_.findings[0].harm);
    } else if (!report_.findings.empty()) {
      add_first_problem(report_.findings[0]);
    }
    add_other_problems();
    if (report_.verdict == Verdict::kFault || report_.verdict == Verdict::kWarning)
      row("checked", report_.summary);
    for (const Gap& gap : report_.unwatched) row("unwatched", gap_text(gap));
  }

  void add_first_problem(const Finding& finding) {
    add_headline(finding);
    const Frame* frame = finding.stack.user_frame();
    if (frame != nullptr && frame->line == 0) {
      row("file", frame->file);
    } else {
      add_place("where", finding);
    }
    row("why", finding.explanation + (finding.inferred ? " [inferred]" : ""));
    if (!finding.fix.empty()) row("fix", finding.fix);
  }

  void add_other_problems() {
    if (report_.findings.size() < 2) return;
    const auto others = std::span(report_.findings).subspan(1);
    if (others[0].op != "load" || !report_.tensors) {
      for (const Finding& finding : others) add_also(finding);
      return;
    }
    constexpr size_t kMaxNamed = 4;
    const auto named = others.first(std::min(others.size(), kMaxNamed));
    for (const Finding& finding : named)
      row("also", finding.harm + (finding.severity == Severity::kFault ? "" : " (warning)"));
    if (const int64_t rest = std::ssize(others) - std::ssize(named); rest > 0)
      row("also", counted(rest, "more problem") + ", at the top of the table");
  }

  void add_headline(std::string_view style, std::string_view verdict, std::string_view text) {
    text_ += format("whynan: {}  {}\n", styled(style, verdict), escape_controls(text));
  }
  void add_headline(const Finding& finding) {
    const bool is_fault = finding.severity == Severity::kFault;
    add_headline(is_fault ? kRed : kYellow, is_fault ? "FAULT" : "WARNING", finding.harm);
  }

  [[nodiscard]] std::string styled(std::string_view style, std::string_view text) const {
    return terminal::styled(style, text, options_.colour);
  }

  void styled_row(std::string_view label, const std::string& text) {
    text_ += format("  {} {}\n", styled(kDim, format("{:<8}", label)), text);
  }
  void row(std::string_view label, std::string_view text) { styled_row(label, escape_controls(text)); }

  [[nodiscard]] std::string on_ranks(const Finding& finding) const {
    if (!report_.has_ranks) return "";
    return ", on " + rank_list(finding.ranks.empty() ? std::span(&finding.rank, 1) : finding.ranks);
  }

  void add_healthy_line() {
    std::vector<std::string> parts{counted(report_.ops, "op") + " checked"};
    if (report_.steps > 0) parts[0] += " in " + counted(report_.steps, "step");
    if (report_.ranks.count > 1)
      parts[0] += " on " + counted(report_.ranks.count - std::ssize(report_.ranks.missing), "rank");
    if (const std::optional<int64_t> shadowed = report_.shadowed_ops)
      parts[0] +=
          format(", {} for rounding too", *shadowed > 0 ? grouped(std::min(*shadowed, report_.ops)) : "none");
    if (!report_.ignored.empty())
      parts.push_back(counted(std::ssize(report_.ignored), "harmless source") + " ignored");
    for (const Gap& gap : report_.unwatched) parts.push_back("unwatched: " + gap_text(gap));
    if (!report_.cut_short.empty()) parts.push_back("the run was cut short: " + report_.cut_short);
    if (report_.is_running) parts.emplace_back("the run is still going");
    parts.push_back("trace " + report_.trace + thinned());
    // Under a traceback, "healthy" would be taken to speak of the whole program.
    if (report_.has_raised) parts.insert(parts.begin(), "the program ended in an exception");
    add_headline(report_.has_raised ? kYellow : kGreen, report_.has_raised ? "no numerical fault" : "healthy",
                 format("{}", fmt::join(parts, "; ")));
  }

  void add_findings() {
    if (report_.verdict == Verdict::kUnchecked) {
      add_headline(kYellow, "UNCHECKED",
                   report_.ops == 0 ? "nothing could be watched"
                                    : "no fault was found, but part of the run was not watched");
    }
    for (const Finding& finding : report_.findings) {
      &finding == report_.findings.data() ? add_root_cause(finding) : add_also(finding);
    }
  }

  void add_also(const Finding& finding) {
    if (finding.is_of_training) return row("also", finding.harm + on_ranks(finding));
    row("also", format("{}{}{}: {}", place_if_known(finding.stack),
                       what_ran(finding.op, finding.phase, finding.stack), on_ranks(finding), finding.harm));
  }

  void add_place(std::string_view label, const Finding& finding) {
    std::string ran = what_ran(finding.op, finding.phase, finding.stack);
    if (!finding.birth.iteration.empty())
      ran += format(", in loop iteration {}", fmt::join(finding.birth.iteration, "."));
    if (const auto step = step_shown(finding); step && !finding.harm.ends_with(format(" {}", *step)))
      ran += format(", at step {}", *step);
    ran += on_ranks(finding);
    const Frame* frame = model_frame(finding.stack);
    if (finding.birth.kind == BirthKind::kUnrecorded) {
      row(label, "in an op that was not recorded");
    } else if (frame == nullptr) {
      row(label, ran);
    } else {
      styled_row(label, format("{}  {}    {}", escape_controls(model_place(finding.stack)),
                               styled(kBold, frame->source), escape_controls(ran)));
    }
    if (frame == nullptr) return;
    // Of a library's lines, only those worth showing have their text.
    for (const Frame* inner = frame; inner != finding.stack.frames.data();) {
      --inner;
      if (!inner->source.empty() || inner == finding.stack.frames.data()) add_frame("inside", *inner);
    }
    if (const Frame* own = finding.stack.user_frame(); own != frame && !own->library) add_frame("from", *own);
  }

  void add_frame(std::string_view label, const Frame& frame) {
    row(label, format("{}  {}", place(frame.file, frame.line), frame.source));
  }

  void add_own_step(const Finding& finding) {
    if (!finding.chart_step || !finding.step || finding.chart_step == finding.step) return;
    row("step", format("{} is the trainer's count; for --steps and inspect it is {}", *finding.chart_step,
                       *finding.step));
  }

  void add_symptom(const Finding& finding) {
    const Frame* frame = finding.stack.user_frame();
    const std::string line = frame != nullptr ? format("{}  {}    ", escape_controls(place(finding.stack)),
                                                       styled(kBold, frame->source))
                                              : "";
    styled_row("where", format("{}from step {}{}", line, step_shown(finding).value_or(0), on_ranks(finding)));
    row("why", finding.explanation);
    const std::string& experiment = finding.error ? finding.error->experiment : finding.experiment;
    if (!experiment.empty()) row("checked", experiment);
    row("fix", finding.fix);
    add_own_step(finding);
  }

  void add_root_cause(const Finding& finding) {
    add_headline(finding);
    if (finding.is_of_training) return add_symptom(finding);
    add_place(finding.error ? "lost" : "born", finding);
    row("why", finding.explanation + (finding.inferred ? " [inferred]" : ""));
    std::vector<std::string> stops;
    for (const Stop& stop : finding.path) stops.push_back(stop_text(stop));
    finding.error ? row("checked", finding.error->experiment)
                  : row("path", format("{}", fmt::join(stops, " → ")));
    if (finding.spread)
      row("spread",
          format("by {} to {}", stop_text(finding.spread->collective), rank_list(finding.spread->ranks)));
    if (const bool is_one = finding.rows.size() == 1; !finding.rows.empty())
      row("data",
          format("{} {} of the batch (dataset {} {})", is_one ? "row" : "rows", first_few(finding.rows),
                 is_one ? "index" : "indices", first_few(finding.dataset_indices)));
    row("fix", finding.fix);
    add_own_step(finding);
    if (!finding.reproducer.empty())
      row("repro", (finding.reproducer.ends_with(".py") ? "" : "no script; see ") + finding.reproducer);
  }

  void add_ignored(const Ignored& source) {
    row("ignored", format("{}{} from {}, {}: {} [{}]", place_if_known(source.stack), number(source.value),
                          what_ran(source.op, source.phase, source.stack), counted(source.count, "time"),
                          source.reason, source.rule));
  }

  const Report& report_;
  const TerminalOptions& options_;
  std::string text_;
};

}  // namespace

std::string gap_text(const Gap& gap) {
  return gap.count > 1 ? format("{} ({})", gap.what, grouped(gap.count)) : gap.what;
}

bool wants_colour(int descriptor) {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return std::string_view(value != nullptr ? value : "");
  };
  return isatty(descriptor) != 0 && variable("NO_COLOR").empty() && variable("TERM") != "dumb";
}

std::string to_terminal(const Report& report, const TerminalOptions& options) {
  return report.post_mortem ? post_mortem_page(report, options.colour) : Page(report, options).render();
}

}  // namespace whynan
