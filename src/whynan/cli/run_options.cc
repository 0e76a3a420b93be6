// The command line of `whynan run`.

#include <CLI/CLI.hpp>

#include "whynan/base/error.h"
#include "whynan/base/escape_controls.h"
#include "whynan/cli/commands.h"
#include "whynan/cli/run.h"
#include "whynan/report/terminal.h"

namespace whynan::cli {
namespace {

CLI::Option* add_setting(CLI::App& command, RunOptions& options, const std::string& key, const char* type,
                         const char* help) {
  const auto choose = [&options, key](const std::string& text) {
    try {
      check_choice(key, text);
    } catch (const Error& cause) {
      throw CLI::ValidationError("--" + key, escape_controls(cause.what()));
    }
    options.choices[key] = text;
  };
  return command.add_option_function<std::string>("--" + key, choose, help)->type_name(type);
}

void add_settings(CLI::App& command, RunOptions& options) {
  add_setting(command, options, "level", "LEVEL",
              "sentinel checks the sinks and replays a bad step; ops (the default) checks each op; full also "
              "summarises and hashes it; shadow follows rounding error in every pass");
  add_setting(command, options, "as", "TYPE",
              "Rank the modules by the error that each would cause in this type");
  add_setting(command, options, "max-trace-size", "SIZE", "Such as 500MB or 2G; 0 for no cap");
  command.add_flag_function(
      "--stop-on-fault,!--no-stop-on-fault",
      [&options](int64_t votes) { options.choices["stop-on-fault"] = votes > 0 ? "true" : "false"; },
      "Stop the program before its optimizer uses a fault");
  add_setting(command, options, "steps", "STEPS", "Watch only these steps, such as 7,100-200,500- or 0-/10")
      ->join(',');
  add_setting(command, options, "modules", "PATHS", "Watch only these modules, such as encoder,'*.attn'")
      ->join(',');
  add_setting(command, options, "skip-modules", "PATHS", "Leave these modules out")->join(',');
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

CLI::App& describe_run(CLI::App& app, RunOptions& options) {
  CLI::App& command = *app.add_subcommand("run", "Run an unmodified program, then give the verdict");
  CLI::Option* out =
      command.add_option("--out", options.out, "Folder for the trace (default: the next in whynan-runs/)")
          ->type_name("DIR");
  command.add_flag("--join", options.joins, "Share that folder with the job's other machines")->needs(out);
  add_settings(command, options);
  command.add_flag("--pdb", options.debugs, "At a fault, open the debugger in the frame of its birth");
  command.add_option("-m", "Run a module, as python -m does; what follows is its arguments")
      ->type_name("MODULE");
  command.add_option("--input", options.inputs, "For a model: one of its inputs, from a NumPy file")
      ->type_name("NAME=FILE.npy")
      ->allow_extra_args(false);
  options.output.makes_folders = true;  // the program may be the one that makes it
  add_output_options(command, options.output);
  command.footer(
      "After the options comes SCRIPT.py ARGS..., -m MODULE ARGS..., -- COMMAND..., or MODEL.onnx --input "
      "NAME=FILE.npy...\n"
      "The options from --level to --skip-modules can be set in [tool.whynan] of pyproject.toml too.\n\n"
      "Examples:\n"
      "  whynan run train.py --epochs 3\n  whynan run --json report.json -- make train\n"
      "  whynan run --pdb -m mypackage.train --epochs 3\n"
      "  whynan run --steps 900- --modules decoder train.py\n"
      "  whynan run model.onnx --input x=x.npy --input mask=mask.npy");
  return command;
}

void split_off_command(const CLI::App& run, std::vector<std::string>& words, RunOptions& options) {
  auto word = words.begin() + 1;
  while (word != words.end() && word->starts_with('-') && *word != "--") {
    // A lone -m is left for the parser to refuse.
    options.is_module = word->starts_with("-m") && (*word != "-m" || word + 1 != words.end());
    if (options.is_module) {
      options.command.assign(word, words.end());
      words.erase(word, words.end());
      return;
    }
    const CLI::Option* option = run.get_option_no_throw(*word++);
    if (option != nullptr && option->get_items_expected_min() > 0 && word != words.end()) ++word;
  }
  if (word == words.end() || split_off_model(words, word, options)) return;
  options.is_script = *word != "--";
  options.command.assign(word + (options.is_script ? 0 : 1), words.end());
  words.erase(word, words.end());
}

}  // namespace

Action add_run(CLI::App& app, std::vector<std::string>& words) {
  auto options = std::make_shared<RunOptions>();
  CLI::App& command = describe_run(app, *options);
  if (!words.empty() && words[0] == "run") split_off_command(command, words, *options);
  command.callback([options] {
    if (options->command.empty()) throw CLI::RequiredError("SCRIPT.py, -m MODULE or -- COMMAND");
  });
  return [options] { return run(*options); };
}

}  // namespace whynan::cli
