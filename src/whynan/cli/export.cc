#include "whynan/formats/export/export.h"

#include <fmt/core.h>

#include <CLI/CLI.hpp>

#include "whynan/base/error.h"
#include "whynan/base/escape_controls.h"
#include "whynan/blame/phrases.h"
#include "whynan/cli/child.h"
#include "whynan/cli/commands.h"
#include "whynan/formats/import/import.h"
#include "whynan/formats/tfdbg/v2_reader.h"
#include "whynan/report/terminal.h"
#include "whynan/trace/run_folder.h"

namespace whynan::cli {
namespace {

struct ExportOptions {
  std::vector<std::string> paths{std::string(kRunsFolder)};
  std::string format;
  std::string out;
};

int export_trace(const ExportOptions& options) {
  if (options.format == "parquet") {
    std::vector<std::string> arguments = options.paths;
    arguments.insert(arguments.begin(), options.out);
    become_python("whynan._parquet", std::move(arguments));
  }
  if (options.paths.size() > 1)
    throw Error(fmt::format("{}: --to {} takes only one folder", options.paths[1], options.format));
  const OutputFolder output(options.out, {.inputs = {options.paths.at(0), latest_run(options.paths[0])}});
  if (options.format == "tfdbg2" && !tfdbg::find_file_sets(options.out).empty()) {
    throw Error(fmt::format("{}: already holds a dump, and TensorBoard reads only one; choose another folder",
                            options.out));
  }
  Trace trace = open_trace(options.paths[0]);
  const int64_t ops =
      (options.format == "tfdbg2" ? export_tfdbg2 : export_tensorboard)(trace, output.draft());
  for (const Gap& gap : trace.damage) fmt::print(stderr, "whynan: left out: {}\n", escape_controls(gap.what));
  if (ops == 0) throw Error(fmt::format("{}: holds no ops to export", trace.folder.string()));
  output.publish();
  fmt::print("whynan: exported {}; see them with: tensorboard --logdir {}\n", counted(ops, "op"),
             escape_controls(for_shell(options.out)));
  return 0;
}

}  // namespace

Action add_export(CLI::App& app) {
  auto options = std::make_shared<ExportOptions>();
  CLI::App& command = *app.add_subcommand("export", "Hand a trace or a tfdbg dump to TensorBoard, or to SQL");
  command.add_option("PATH", options->paths,
                     "A trace or dump folder; for parquet, also those of one job's machines (default: the "
                     "latest in whynan-runs/)");
  command
      .add_option("--to", options->format,
                  "tensorboard: each module's health; tfdbg2: every op, for Debugger V2; parquet: tables for "
                  "DuckDB, pandas or Spark")
      ->required()
      ->type_name("FORMAT")
      ->check(CLI::IsMember({"tensorboard", "tfdbg2", "parquet"}));
  command.add_option("-o,--out", options->out, "Folder to write to")->required()->type_name("DIR");
  command.footer(
      "Examples:\n  whynan export whynan-runs/0007 --to tfdbg2 -o logs\n"
      "  whynan export traces/node0 traces/node1 --to parquet -o tables");
  return [options] { return export_trace(*options); };
}

}  // namespace whynan::cli
