#include <CLI/CLI.hpp>

#include "whynan/analysis/precision/precision.h"
#include "whynan/blame/verdict.h"
#include "whynan/cli/commands.h"
#include "whynan/cli/progress_bar.h"
#include "whynan/formats/import/import.h"
#include "whynan/post_mortem/post_mortem.h"
#include "whynan/trace/run_folder.h"

namespace whynan::cli {
namespace {

struct ExplainOptions {
  std::vector<std::string> paths{std::string(kRunsFolder)};
  std::string as;
  OutputOptions output;
};

Report explain_unwatched(const std::vector<std::filesystem::path>& paths, std::optional<DType> target) {
  ProgressBar bar;
  return explain_job_output(paths, {.as = target, .progress = bar.handler()});
}

int explain(const ExplainOptions& options) {
  const Delivery delivery(options.output, options.paths);
  const std::vector<std::filesystem::path> paths(options.paths.begin(), options.paths.end());
  if (std::ranges::all_of(paths, holds_job_output))
    return delivery.deliver(explain_unwatched(paths, dtype_named(options.as)), stdout);
  Trace trace = open_job(paths);
  Report report = analyse(trace, {.has_all_machines = true});
  if (const std::optional<DType> target = dtype_named(options.as))
    add_precision_advice(trace, *target, report);
  return delivery.deliver(report, stdout);
}

}  // namespace

Action add_explain(CLI::App& app) {
  auto options = std::make_shared<ExplainOptions>();
  CLI::App& command = *app.add_subcommand(
      "explain", "Give the verdict for a stored trace, a tfdbg dump, or a job's checkpoints and logs");
  command.add_option("PATH", options->paths,
                     "A trace or dump folder, those of one job's machines, or the output folder of a job "
                     "that was not watched (default: the latest in whynan-runs/)");
  add_narrower_type(command, options->as, "Also say which modules would overflow in this type");
  add_output_options(command, options->output);
  command.footer(
      "Examples:\n  whynan explain whynan-runs/0007 --show-ignored\n"
      "  whynan explain traces/node0 traces/node1\n  whynan explain whynan-runs/0007 --as float16\n  whynan "
      "explain trainer_output/");
  return [options] { return explain(*options); };
}

}  // namespace whynan::cli
