#include <fmt/chrono.h>

#include <CLI/CLI.hpp>

#include "whynan/base/error.h"
#include "whynan/base/escape_controls.h"
#include "whynan/blame/phrases.h"
#include "whynan/blame/verdict.h"
#include "whynan/cli/commands.h"
#include "whynan/report/terminal.h"
#include "whynan/trace/allowance.h"
#include "whynan/trace/command_line.h"
#include "whynan/trace/old_runs.h"
#include "whynan/trace/run_folder.h"

namespace whynan::cli {
namespace {

struct RunsCommand {
  std::string folder{kRunsFolder};
  bool cleans = false;
  int keep = 5;
};

std::string time_text(std::filesystem::file_time_type time) {
  using std::chrono::system_clock;
  const auto when =
      std::chrono::time_point_cast<system_clock::duration>(std::chrono::file_clock::to_sys(time));
  return fmt::format("{:%Y-%m-%d %H:%M}", fmt::localtime(system_clock::to_time_t(when)));
}

using RunRow = std::array<std::string, 7>;

RunRow row_of(const StoredRun& run) {
  RunRow row{escape_controls(run.folder.filename().string()),
             time_text(run.last_write),
             "unreadable",
             "",
             "",
             size_text(bytes_under(run.folder))};
  try {
    Trace trace = read_abridged(run.parts);
    for (const std::filesystem::path& part : run.parts)
      trace.segments[part] = {};  // a verdict needs no events
    const Report report = analyse(trace, {.has_all_machines = true});
    row[2] = report.is_running ? "running" : report.cut_short.empty() ? "finished" : "cut short";
    row[3] = name_of(report.verdict);
    row[4] = grouped(report.steps);
    if (trace.run) row[6] = escape_controls(command_text(trace.run->command));
  } catch (const Error& error) {
    row[6] = escape_controls(error.what());
  }
  return row;
}

void list_runs(const std::vector<StoredRun>& runs) {
  std::vector<RunRow> rows{{"run", "last written", "state", "verdict", "steps", "size", "command"}};
  for (const StoredRun& run : runs) rows.push_back(row_of(run));
  std::array<size_t, 6> widths{};
  for (const RunRow& row : rows) {
    for (size_t column = 0; column < widths.size(); ++column)
      widths[column] = std::max(widths[column], row[column].size());
  }
  for (const RunRow& row : rows) {
    fmt::print("{:<{}}  {:<{}}  {:<{}}  {:<{}}  {:>{}}  {:>{}}{}{}\n", row[0], widths[0], row[1], widths[1],
               row[2], widths[2], row[3], widths[3], row[4], widths[4], row[5], widths[5],
               row[6].empty() ? "" : "  ", row[6]);
  }
}

int clean_runs(std::vector<StoredRun> runs, int keep) {
  const size_t running = std::erase_if(runs, is_in_use);
  const int64_t old = std::max<int64_t>(std::ssize(runs) - keep, 0);
  int64_t removed = 0;
  size_t freed = 0;
  for (const StoredRun& run : std::span(runs).first(old)) {
    const size_t bytes = bytes_under(run.folder);
    try {
      remove_run(run);
      ++removed;
      std::error_code error;
      fmt::print(
          "removed {}{}\n", escape_controls(run.folder.string()),
          std::filesystem::exists(run.folder, error) ? ", but for files that whynan did not write" : "");
    } catch (const Error& error) {
      fmt::print(stderr, "whynan: {}\n", escape_controls(error.what()));
    }
    freed += bytes - std::min(bytes, bytes_under(run.folder));
  }
  fmt::print("whynan: removed {} ({}); kept {} that ended and {} running\n", counted(removed, "run"),
             size_text(freed), std::ssize(runs) - removed, running);
  return removed == old ? 0 : kUsageStatus;
}

int run_runs(const RunsCommand& command) {
  std::error_code error;
  const bool is_unused = command.folder == kRunsFolder && !std::filesystem::exists(command.folder, error);
  std::vector<StoredRun> runs = is_unused ? std::vector<StoredRun>() : stored_runs(command.folder);
  if (runs.empty()) {
    fmt::print("whynan: no runs in {}{}\n", escape_controls(command.folder),
               holds_trace(command.folder) ? ": it is one run, so name the folder above it" : "");
    return 0;
  }
  if (command.cleans) return clean_runs(std::move(runs), command.keep);
  list_runs(runs);
  return 0;
}

}  // namespace

Action add_runs(CLI::App& app) {
  auto options = std::make_shared<RunsCommand>();
  CLI::App& command = *app.add_subcommand("runs", "List the stored runs, or remove the old ones");
  command.add_option("FOLDER", options->folder, "A folder of runs (default: whynan-runs/)");
  CLI::Option* clean =
      command.add_flag("--clean", options->cleans, "Remove the old runs, and never one that is running");
  command.add_option("--keep", options->keep, "How many of the latest ended runs stay (default: 5)")
      ->type_name("N")
      ->check(CLI::Range(0, INT_MAX).description(""))
      ->needs(clean);
  command.footer("Examples:\n  whynan runs\n  whynan runs --clean --keep 2");
  return [options] { return run_runs(*options); };
}

}  // namespace whynan::cli
