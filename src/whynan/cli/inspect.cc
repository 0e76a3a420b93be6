#include <fmt/core.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <cstring>
#include <iostream>

#include "whynan/base/error.h"
#include "whynan/base/escape_controls.h"
#include "whynan/cli/commands.h"
#include "whynan/inspect/interpreter.h"
#include "whynan/report/terminal.h"
#include "whynan/trace/run_folder.h"

namespace whynan::cli {
namespace {

struct InspectOptions {
  std::string path{kRunsFolder};
  std::vector<std::string> commands;
};

class Inspector {
 public:
  explicit Inspector(const std::string& path) : recording_(inspect::open_recording(path)) { print_notes(); }

  int run(const std::vector<std::string>& commands) {
    for (const std::string& command : commands) {
      const Outcome outcome = execute(command);
      if (outcome != Outcome::kDone) return outcome == Outcome::kFailed ? kUsageStatus : 0;
    }
    return 0;
  }

  int prompt() {
    const bool is_typed = isatty(STDIN_FILENO) != 0;
    if (is_typed) fmt::print(stderr, "help lists the commands. To begin: lt -f has_inf_or_nan\n");
    for (std::string line;;) {
      if (is_typed) fmt::print(stderr, "whynan> ");
      if (!std::getline(std::cin, line)) break;
      if (execute(line) == Outcome::kExit) return 0;
    }
    if (is_typed) fmt::print(stderr, "\n");
    return 0;
  }

 private:
  enum class Outcome : uint8_t { kDone, kFailed, kExit };

  Outcome execute(const std::string& line) {
    Outcome outcome = Outcome::kFailed;
    std::string problem;
    try {
      outcome = inspect::interpret(*recording_, line, page_) ? Outcome::kDone : Outcome::kExit;
    } catch (const std::exception& error) {
      problem = error.what();
    }
    if (std::fflush(stdout) != 0)
      throw WriteError(fmt::format("the output cannot be written: {}", std::strerror(errno)));
    print_notes();
    if (outcome == Outcome::kFailed) fmt::print(stderr, "whynan: {}\n", escape_controls(problem));
    return outcome;
  }

  // Each is printed once, as it is met.
  void print_notes() {
    constexpr size_t kMaxAtOnce = 10;
    const std::vector<std::string>& notes = recording_->notes();
    const size_t end = std::min(notes.size(), noted_ + kMaxAtOnce);
    for (; noted_ < end; ++noted_) fmt::print(stderr, "whynan: note: {}\n", escape_controls(notes[noted_]));
    if (end < notes.size()) fmt::print(stderr, "whynan: note: and {} more\n", notes.size() - end);
    noted_ = notes.size();
  }

  std::unique_ptr<inspect::Recording> recording_;
  inspect::Page page_{stdout, wants_colour(STDOUT_FILENO)};
  size_t noted_ = 0;
};

int run_inspector(const InspectOptions& options) {
  Inspector inspector(options.path);
  return options.commands.empty() ? inspector.prompt() : inspector.run(options.commands);
}

}  // namespace

Action add_inspect(CLI::App& app) {
  const auto options = std::make_shared<InspectOptions>();
  CLI::App& command = *app.add_subcommand(
      "inspect", "Browse a trace or a tfdbg dump: tensors, values, inputs, consumers, source");
  command.add_option("PATH", options->path, "A trace or dump folder (default: the latest in whynan-runs/)");
  command.add_option("-c,--command", options->commands, "Run this instead of the prompt; may repeat")
      ->allow_extra_args(false)
      ->type_name("COMMAND");
  command.footer(
      "The command help lists the others.\n\nExample:\n"
      "  whynan inspect dump -c 'lt -f has_inf_or_nan' -c 'li -r loss' -c 'pt loss'");
  return [options] { return run_inspector(*options); };
}

}  // namespace whynan::cli
