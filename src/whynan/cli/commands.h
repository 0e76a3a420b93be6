#pragma once

#include <functional>
#include <string>
#include <vector>

#include "whynan/cli/output.h"

namespace CLI {
class App;
}

// Each returns the exit status, and throws Error for bad input.
namespace whynan::cli {

struct RunOptions {
  std::string out;
  bool joins = false;  // other launchers write to `out` too
  std::string level = "ops";
  std::string max_trace_size;
  bool stop_on_fault = false;
  OutputOptions output;
  std::vector<std::string> inputs;  // of a model, as NAME=FILE
  std::vector<std::string> command;
  bool is_script = false;  // the command starts with a Python file or a model, not a program
};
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
