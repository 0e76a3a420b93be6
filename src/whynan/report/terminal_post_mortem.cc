#include "whynan/report/terminal_post_mortem.h"

#include <fmt/core.h>

#include <filesystem>

#include "whynan/analysis/post_mortem.h"
#include "whynan/base/escape_controls.h"
#include "whynan/blame/phrases.h"
#include "whynan/report/terminal_tables.h"

namespace whynan::terminal {
namespace {

class PostMortemPage {
 public:
  PostMortemPage(const Report& report, bool colour)
      : report_(report), story_(*report.post_mortem), colour_(colour) {}

  std::string render() && {
    if (report_.precision) text_ += precision_lines(*report_.precision, colour_);
    add_verdict();
    const bool is_healthy = report_.verdict == Verdict::kHealthy;
    if (!is_healthy) add_checkpoints();
    rows("drift", story_.drifts, [](const Drift& drift) {
      return fmt::format("{} grew from {} to {}, between {} and {}", drift.name, number(drift.from),
                         number(drift.to), last_part(drift.first), last_part(drift.last));
    });
    for (const LoggedEvent& event : story_.events) {
      if (report_.findings.empty() || event.text != report_.findings[0].explanation) row("logs", event.text);
    }
    rows("unread", report_.unwatched, gap_text);
    rows("error", report_.errors, std::identity());
    rows("also", story_.other_runs,
         [](const auto& run) { return fmt::format("another run, {}: {}", run.first, name_of(run.second)); });
    if (is_healthy) return std::move(text_);
    if (!story_.resume.empty()) {
      row("fix", story_.resume);
    } else if (!report_.findings.empty()) {
      row("fix", report_.findings[0].fix);
    }
    row("checked", report_.summary);
    if (report_.tensors) row("more", "scan one checkpoint to list its tensors; --json has them all");
    return std::move(text_);
  }

 private:
  static std::string last_part(const std::string& path) { return std::filesystem::path(path).filename(); }

  void add_verdict() {
    const auto headline = [&](std::string_view style, std::string_view verdict, std::string_view text) {
      text_ += fmt::format("whynan: {}  {}\n", styled(style, verdict, colour_), escape_controls(text));
    };
    if (report_.verdict == Verdict::kHealthy) return headline(kGreen, "healthy", report_.summary);
    if (report_.verdict == Verdict::kUnchecked) {
      const auto unread =
          std::ranges::find(story_.checkpoints, SavedCheckpoint::kUnread, &SavedCheckpoint::state);
      headline(kYellow, "UNCHECKED",
               unread != story_.checkpoints.end() ? unread->path + " could not be read whole"
                                                  : "part of the job could not be checked");
    }
    if (report_.findings.empty()) return;
    const Finding& finding = report_.findings[0];
    if (report_.verdict == Verdict::kUnchecked) {
      row("warning", finding.harm);
    } else {
      const bool is_fault = finding.severity == Severity::kFault;
      headline(is_fault ? kRed : kYellow, is_fault ? "FAULT" : "WARNING", finding.harm);
    }
    if (!finding.stack.frames.empty()) row("file", finding.stack.frames[0].file);
    row("why", finding.explanation);
  }

  void add_checkpoints() {
    const std::vector<SavedCheckpoint>& all = story_.checkpoints;
    const auto add = [&](std::string_view label, const std::string& path, std::string_view which) {
      const auto found = std::ranges::find(all, path, &SavedCheckpoint::path);
      if (found == all.end()) return;
      std::string text = fmt::format("{}, the {}", path, which);
      if (found->step) text += fmt::format(", at step {}", *found->step);
      if (path == story_.first_bad) {
        const auto later =
            std::ranges::count(found + 1, all.end(), SavedCheckpoint::kNonFinite, &SavedCheckpoint::state);
        if (found->state == SavedCheckpoint::kFinite) text += "; its values are finite";
        if (later > 0)
          text += fmt::format("; {} bad too", later == 1 ? "1 more is" : grouped(later) + " more are");
      }
      row(label, text);
    };
    add("good", story_.last_good, "last good checkpoint");
    if (story_.last_good.empty() && !story_.resume.empty())
      row("good", "no checkpoint is known to be from before that");
    add("bad", story_.first_bad, "first bad one");
  }

  template <class Item, class Describe>
  void rows(std::string_view label, const std::vector<Item>& items, Describe describe) {
    constexpr size_t kMaxRows = 3;
    for (size_t at = 0; at < std::min(items.size(), kMaxRows); ++at) row(label, describe(items[at]));
    if (items.size() > kMaxRows) row(label, fmt::format("and {} more (--json)", items.size() - kMaxRows));
  }

  void row(std::string_view label, std::string_view text) {
    text_ +=
        fmt::format("  {} {}\n", styled(kDim, fmt::format("{:<8}", label), colour_), escape_controls(text));
  }

  const Report& report_;
  const PostMortem& story_;
  bool colour_;
  std::string text_;
};

}  // namespace

std::string post_mortem_page(const Report& report, bool colour) {
  return PostMortemPage(report, colour).render();
}

}  // namespace whynan::terminal
