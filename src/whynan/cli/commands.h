#pragma once

#include <functional>
#include <string>
#include <vector>

#include "whynan/capture/settings.h"
#include "whynan/cli/output.h"

namespace CLI {
class App;
}

// Each returns the exit status, and throws Error for bad input.
namespace whynan::cli {

void add_output_options(CLI::App& command, OutputOptions& options);

struct RunOptions {
  std::string out;
  bool joins = false;  // other launchers write to `out` too
  Choices choices;
  OutputOptions output;
  std::vector<std::string> inputs;  // of a model, as NAME=FILE
  std::vector<std::string> command;
  bool is_script = false;  // the command starts with a Python file or a model, not a program
};
CLI::App& add_run(CLI::App& app, RunOptions& options);
// Moves the watched program's words from `words` to `options`, so that its flags are never taken for ours.
void split_off_command(const CLI::App& run, std::vector<std::string>& words, RunOptions& options);
bool is_model_file(const std::string& path);
int run(RunOptions options);

struct ExplainOptions {
  std::vector<std::string> paths;
  std::string as;  // a type to give precision advice for
  OutputOptions output;
};
int explain(const ExplainOptions& options);

struct ExportOptions {
  std::vector<std::string> paths;
  std::string format;
  std::string out;
};
int export_trace(const ExportOptions& options);

// These add their subcommand, and return what runs it.
std::function<int()> add_diff(CLI::App& app);
std::function<int()> add_instrument(CLI::App& app);
std::function<int()> add_scan(CLI::App& app);
std::function<int()> add_serve(CLI::App& app);
std::function<int()> add_strip(CLI::App& app);
std::function<int()> add_inspect(CLI::App& app);
std::function<int()> add_report(CLI::App& app);
std::function<int()> add_runs(CLI::App& app);

}  // namespace whynan::cli
