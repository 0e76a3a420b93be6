#include <CLI/CLI.hpp>

#include "whynan/analysis/precision/precision.h"
#include "whynan/blame/verdict.h"
#include "whynan/cli/commands.h"
#include "whynan/formats/import/import.h"
#include "whynan/trace/run_folder.h"

namespace whynan::cli {
namespace {

struct ExplainOptions {
  std::vector<std::string> paths{std::string(kRunsFolder)};
  std::string as;
  OutputOptions output;
};

int explain(const ExplainOptions& options) {
  const Delivery delivery(options.output, options.paths);
  Trace trace = open_job({options.paths.begin(), options.paths.end()});
  Report report = analyse(trace, {.has_all_machines = true});
  if (const std::optional<DType> target = dtype_named(options.as))
    add_precision_advice(trace, *target, report);
  return delivery.deliver(report, stdout);
}

}  // namespace

Action add_explain(CLI::App& app) {
  auto options = std::make_shared<ExplainOptions>();
  CLI::App& command = *app.add_subcommand("explain", "Give the verdict for a stored trace or a tfdbg dump");
  command.add_option(
      "PATH", options->paths,
      "A trace or dump folder, or those of one job's machines (default: the latest in whynan-runs/)");
  add_narrower_type(command, options->as, "Also say which modules would overflow in this type");
  add_output_options(command, options->output);
  command.footer(
      "Examples:\n  whynan explain whynan-runs/0007 --show-ignored\n"
      "  whynan explain traces/node0 traces/node1\n  whynan explain whynan-runs/0007 --as float16");
  return [options] { return explain(*options); };
}

}  // namespace whynan::cli
