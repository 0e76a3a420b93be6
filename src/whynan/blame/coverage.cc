#include "whynan/blame/coverage.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "whynan/blame/phrases.h"
#include "whynan/trace/presence.h"

namespace whynan {
namespace {

// A larger count comes from a damaged trace.
constexpr int64_t kMaxRanks = int64_t{1} << 20U;

void add_gap(std::vector<Gap>& gaps, const Gap& gap) {
  const auto same =
      std::find_if(gaps.begin(), gaps.end(), [&](const Gap& known) { return known.what == gap.what; });
  if (same == gaps.end()) {
    gaps.push_back(gap);
  } else {
    same->count += gap.count;
  }
}

// Sinks are written at once, so a trace is whole up to its cut. A process that was asked to stop had no more
// to do. One that was killed had, and what it last computed may have been on its way to a result.
void add_endings(const Trace& trace, Report& report) {
  const bool is_stopped = trace.run && was_stopped(*trace.run);
  std::vector<int64_t> killed;
  for (const auto& [key, journal] : trace.journals) {
    const Progress& progress = journal.progress;
    // It has outlived the `watch` block that forked it.
    if (journal.is_running && progress.trains && !trace.run && !report.is_running) {
      report.unwatched.push_back(
          {fmt::format("the rest of process {}, which still trains; wait for it", journal.process.pid), 1,
           true});
    }
    if (progress.finished || progress.terminated || journal.is_running || progress.ops == 0) continue;
    report.cut_short = fmt::format("process {} did not finish", journal.process.pid);
    if (!is_stopped) killed.push_back(journal.process.pid);
  }
  std::string lost = killed.empty() ? "" : fmt::format("the end of process {}, which was killed", killed[0]);
  if (const std::optional<Run>& run = trace.run) {
    report.program_status = run->exit_status;
    if (!run->exit_status && !report.is_running) {
      report.cut_short = "it was killed";
      lost = "the end of the run: whynan run was killed, or its journal is cut";
    } else if (run->signal != 0) {
      report.cut_short = fmt::format("the program ended on signal {} ({})", run->signal,
                                     strsignal(static_cast<int>(run->signal)));
      if (!is_stopped) lost = "the end of the program, which was killed";
    }
  }
  if (lost.empty()) return;
  report.unwatched.push_back({lost + "; let it finish, or stop it with Ctrl-C or SIGTERM",
                              std::max<int64_t>(std::ssize(killed), 1), true});
}

void add_lost_ranks(const AnalysisOptions& options, Report& report) {
  const Roll& roll = report.ranks;
  if (!roll.missing.empty()) {
    const char* advice = !options.has_all_machines ? "give whynan explain every machine's folder"
                         : report.is_running       ? "no trace was found yet"
                                                   : "no trace was found";
    report.unwatched.push_back(
        {fmt::format("{}: {}", rank_list(roll.missing), advice), 1, options.has_all_machines});
  }
  const auto was = [](const std::vector<int64_t>& ranks) {
    return rank_list(ranks) + (ranks.size() == 1 ? " was" : " were");
  };
  std::vector<std::string> parts;
  if (!roll.killed.empty()) parts.push_back(was(roll.killed) + " killed");
  if (!roll.terminated.empty()) parts.push_back(was(roll.terminated) + " ended by SIGTERM");
  if (!parts.empty()) report.cut_short = fmt::format("{}", fmt::join(parts, "; "));
}

}  // namespace

Roll call_roll(const Trace& trace) {
  Roll roll;
  std::set<int64_t> present;
  std::set<int64_t> killed;
  std::set<int64_t> terminated;
  for (const auto& [key, journal] : trace.journals) {
    if (journal.process.ranks <= 0) continue;
    roll.count = std::clamp(journal.process.ranks, roll.count, kMaxRanks);
    present.insert(journal.process.rank);
    if (!journal.progress.finished && !journal.is_running)
      (journal.progress.terminated ? terminated : killed).insert(journal.process.rank);
  }
  for (int64_t rank = 0; rank < roll.count; ++rank) {
    if (!present.contains(rank)) roll.missing.push_back(rank);
  }
  roll.killed.assign(killed.begin(), killed.end());
  roll.terminated.assign(terminated.begin(), terminated.end());
  return roll;
}

void add_coverage(const Trace& trace, const AnalysisOptions& options, Report& report) {
  report.is_running = trace.is_running;
  for (const auto& [key, journal] : trace.journals) {
    const Progress& progress = journal.progress;
    report.ops += progress.ops;
    if (progress.shadowed_ops) report.shadowed_ops = report.shadowed_ops.value_or(0) + *progress.shadowed_ops;
    report.has_raised = report.has_raised || progress.raised;
    report.thinned_events += progress.thinned_events;
    report.steps = std::max(report.steps, progress.steps);
    report.has_ranks = report.has_ranks || journal.process.rank != 0 || journal.process.ranks > 1;
    for (const Gap& gap : progress.gaps) add_gap(report.unwatched, gap);
    if (progress.lost_events > 0)
      add_gap(report.unwatched, {"events that were checked but not stored", progress.lost_events});
  }
  for (const Gap& gap : trace.damage) add_gap(report.unwatched, gap);
  if (report.ops == 0 && !trace.replay) {
    const char* yet = report.is_running ? " yet" : "";
    report.unwatched.push_back(
        {fmt::format("the whole program: no op of a supported framework was checked{}", yet), 1, true});
  }
  add_endings(trace, report);
  add_lost_ranks(options, report);
}

}  // namespace whynan
