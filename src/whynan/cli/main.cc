#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>

#include "whynan/cli/commands.h"
#include "whynan/report/terminal.h"
#include "whynan/trace/run_folder.h"

namespace whynan::cli {

void add_output_options(CLI::App& command, OutputOptions& options) {
  command.add_option("--json", options.json, "Also write the report to this file, as JSON")
      ->type_name("FILE");
  command.add_flag("--show-ignored", options.show_ignored, "List the non-finite values that did no harm");
}

namespace {

void add_explain(CLI::App& app, ExplainOptions& options) {
  CLI::App& command = *app.add_subcommand("explain", "Give the verdict for a stored trace or a tfdbg dump");
  options.paths = {std::string(kRunsFolder)};
  command.add_option(
      "paths", options.paths,
      "A trace or dump folder, or those of one job's machines (default: the latest in whynan-runs/)");
  command.add_option("--as", options.as, "Also say which modules would overflow in this type")
      ->check(CLI::IsMember({"float16", "bfloat16", "float8_e4m3fn"}));
  add_output_options(command, options.output);
  command.footer(
      "Examples:\n  whynan explain whynan-runs/0007 --show-ignored\n  whynan explain traces/node0 "
      "traces/node1\n  whynan explain whynan-runs/0007 --as float16");
}

CLI::App& add_export(CLI::App& app, ExportOptions& options) {
  CLI::App& command = *app.add_subcommand("export", "Hand a trace or a tfdbg dump to TensorBoard, or to SQL");
  options.paths = {std::string(kRunsFolder)};
  command.add_option("paths", options.paths,
                     "A trace or dump folder; for parquet, also those of one job's machines (default: the "
                     "latest in whynan-runs/)");
  command
      .add_option("--to", options.format,
                  "tensorboard: each module's health; tfdbg2: every op, for Debugger V2; parquet: tables for "
                  "DuckDB, pandas or Spark")
      ->required()
      ->check(CLI::IsMember({"tensorboard", "tfdbg2", "parquet"}));
  command.add_option("-o,--out", options.out, "Folder to write to")->required()->type_name("DIR");
  command.footer(
      "Examples:\n  whynan export whynan-runs/0007 --to tfdbg2 -o logs\n"
      "  whynan export traces/node0 traces/node1 --to parquet -o tables");
  return command;
}

int dispatch(std::vector<std::string> words) {
  CLI::App app("Finds where a tensor program's harmful NaN or infinity was born, and why.", "whynan");
  app.set_version_flag("--version", "whynan " WHYNAN_VERSION);
  app.require_subcommand(1);
  app.footer("Exit status: 0 healthy or a warning, 1 a fault, 2 unchecked or a usage error.");
  RunOptions run_options;
  ExplainOptions explain_options;
  const CLI::App& run_command = add_run(app, run_options);
  add_explain(app, explain_options);
  ExportOptions export_options;
  const CLI::App& export_command = add_export(app, export_options);
  const std::map<std::string, std::function<int()>> others = {{"instrument", add_instrument(app)},
                                                              {"inspect", add_inspect(app)},
                                                              {"report", add_report(app)},
                                                              {"runs", add_runs(app)},
                                                              {"scan", add_scan(app)},
                                                              {"serve", add_serve(app)},
                                                              {"strip", add_strip(app)},
                                                              {"diff", add_diff(app)}};

  if (!words.empty() && words[0] == "run") split_off_command(run_command, words, run_options);
  std::reverse(words.begin(), words.end());
  try {
    app.parse(words);
    if (run_command.parsed() && run_options.command.empty())
      throw CLI::RequiredError("SCRIPT.py or -- COMMAND");
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageStatus;
  }
  if (const auto other = others.find(app.get_subcommands()[0]->get_name()); other != others.end())
    return other->second();
  if (export_command.parsed()) return export_trace(export_options);
  return run_command.parsed() ? run(std::move(run_options)) : explain(explain_options);
}

}  // namespace
}  // namespace whynan::cli

int main(int count, char** words) {
  try {
    return whynan::cli::dispatch({words + 1, words + count});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "whynan: %s\n", whynan::inert(error.what()).c_str());
    return whynan::cli::kUsageStatus;
  }
}
