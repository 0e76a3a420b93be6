#include <fmt/core.h>

#include <CLI/CLI.hpp>

#include "whynan/analysis/history/history.h"
#include "whynan/analysis/precision/precision.h"
#include "whynan/base/error.h"
#include "whynan/base/escape_controls.h"
#include "whynan/blame/verdict.h"
#include "whynan/cli/commands.h"
#include "whynan/cli/diff.h"
#include "whynan/formats/import/import.h"
#include "whynan/formats/weights/weights.h"
#include "whynan/post_mortem/post_mortem.h"
#include "whynan/report/html.h"
#include "whynan/report/terminal.h"
#include "whynan/trace/run_folder.h"

namespace whynan::cli {
namespace {

namespace fs = std::filesystem;

struct Options {
  std::vector<std::string> paths{std::string(kRunsFolder)};
  std::string out;
  std::string as;
  bool compares = false;
};

// A dump often shares its folder with checkpoints.
bool is_for_a_scan(const fs::path& path) {
  std::error_code error;
  return !(fs::is_directory(path, error) && holds_run(path)) && weights::holds_weights(path);
}

Report report_on(const Options& options) {
  if (options.compares) {
    if (options.paths.size() != 2) throw Error("--diff takes two paths");
    return diff_report(options.paths[0], options.paths[1]);
  }
  const std::vector<fs::path> paths(options.paths.begin(), options.paths.end());
  const std::optional<DType> target = dtype_named(options.as);
  if (std::any_of(paths.begin(), paths.end(), is_for_a_scan))
    return scan_in_order(paths, {.as = target, .histograms = true});
  Trace trace = open_job(paths);
  Report report = analyse(trace, {.has_all_machines = true});
  add_history(trace, report);
  if (target) add_precision_advice(trace, *target, report);
  return report;
}

int write_page(const Options& options) {
  const OutputFile page(
      options.out,
      {.kind = "an HTML report of whynan's",
       .is_of_kind = [](const fs::path& file) { return is_html_report(MappedFile(file).bytes()); },
       .inputs = {options.paths.begin(), options.paths.end()}});
  const Report report = report_on(options);
  page.write(to_html(report));
  for (const std::string& error : report.errors) fmt::print(stderr, "whynan: {}\n", escape_controls(error));
  fmt::print(stderr, "whynan: wrote {}; the verdict is {}{}\n", escape_controls(options.out),
             name_of(report.verdict), report.is_running ? " so far: the run is still going" : "");
  return report.errors.empty() ? 0 : kUsageStatus;
}

}  // namespace

Action add_report(CLI::App& app) {
  auto options = std::make_shared<Options>();
  CLI::App& command =
      *app.add_subcommand("report", "Show a run, a dump, weight files or a diff as one HTML page");
  command.add_option(
      "PATH", options->paths,
      "A trace or dump folder, those of one job's machines, or weight files (default: the latest "
      "in whynan-runs/)");
  command.add_option("-o,--out", options->out, "The page to write")->required()->type_name("FILE.html");
  CLI::Option* diff =
      command.add_flag("--diff", options->compares, "Compare the two paths, as whynan diff does");
  add_narrower_type(command, options->as, "Also show what would overflow in this type")->excludes(diff);
  command.footer(
      "Examples:\n  whynan report whynan-runs/0007 -o run.html\n"
      "  whynan report model.safetensors --as float16 -o weights.html\n"
      "  whynan report --diff good/ bad/ -o diff.html\n\n"
      "Exit status: 0 whatever the verdict; 2 if some input could not be read, or the page not written.");
  return [options] { return write_page(*options); };
}

}  // namespace whynan::cli
