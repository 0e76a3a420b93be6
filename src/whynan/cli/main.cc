#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>

#include "whynan/cli/commands.h"
#include "whynan/report/terminal.h"
#include "whynan/trace/run_folder.h"

namespace whynan::cli {
namespace {

void add_output_options(CLI::App& command, OutputOptions& options) {
  command.add_option("--json", options.json, "Also write the report to this file, as JSON")
      ->type_name("FILE");
  command.add_flag("--show-ignored", options.show_ignored, "List the non-finite values that did no harm");
}

CLI::App& add_run(CLI::App& app, RunOptions& options) {
  CLI::App& command = *app.add_subcommand("run", "Run an unmodified program, then give the verdict");
  CLI::Option* out =
      command.add_option("--out", options.out, "Folder for the trace (default: the next in whynan-runs/)")
          ->type_name("DIR");
  command.add_flag("--join", options.joins, "Share that folder with the job's other machines")->needs(out);
  command
      .add_option("--level", options.level,
                  "sentinel checks the sinks and replays a bad step; ops checks each op; full also "
                  "summarises and hashes it")
      ->check(CLI::IsMember({"sentinel", "ops", "full"}));
  command.add_option("--max-trace-size", options.max_trace_size, "Such as 500MB or 2G; 0 for no cap")
      ->type_name("SIZE");
  command.add_flag("--stop-on-fault", options.stop_on_fault,
                   "Stop the program before its optimizer uses a fault");
  command.add_option("--input", options.inputs, "For a model: one of its inputs, from a NumPy file")
      ->type_name("NAME=FILE.npy")
      ->allow_extra_args(false);
  add_output_options(command, options.output);
  command.footer(
      "After the options comes SCRIPT.py ARGS..., or -- COMMAND..., or MODEL.onnx --input "
      "NAME=FILE.npy...\n\n"
      "Examples:\n"
      "  whynan run train.py --epochs 3\n  whynan run --json report.json -- python -m mypackage.train\n"
      "  whynan run model.onnx --input x=x.npy --input mask=mask.npy");
  return command;
}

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

// A model has no flags of its own, so ours may follow it.
bool split_off_model(std::vector<std::string>& words, std::vector<std::string>::iterator model,
                     RunOptions& options) {
  if (!is_model_file(*model)) return false;
  options.command = {*model};
  options.is_script = true;
  words.erase(model);
  return true;
}

// Moves the watched program's words from `words` to `options`, so that its flags are never taken for ours.
void split_off_command(const CLI::App& run, std::vector<std::string>& words, RunOptions& options) {
  auto word = words.begin() + 1;
  while (word != words.end() && word->starts_with('-') && *word != "--") {
    const CLI::Option* option = run.get_option_no_throw(*word++);
    if (option != nullptr && option->get_items_expected_min() > 0 && word != words.end()) ++word;
  }
  if (word == words.end() || split_off_model(words, word, options)) return;
  options.is_script = *word != "--";
  options.command.assign(word + (options.is_script ? 0 : 1), words.end());
  words.erase(word, words.end());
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
