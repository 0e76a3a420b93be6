#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>

#include "whynan/base/escape_controls.h"
#include "whynan/cli/commands.h"

namespace whynan::cli {
namespace {

int dispatch(std::vector<std::string> words) {
  CLI::App app("Finds where a tensor program's harmful NaN or infinity was born, and why.", "whynan");
  app.set_version_flag("--version", "whynan " WHYNAN_VERSION);
  app.require_subcommand(1);
  app.failure_message([](const CLI::App*, const CLI::Error& error) {
    return "whynan: " + escape_controls(error.what()) + "; add --help for the usage\n";
  });
  app.footer(
      "Exit status: 0 healthy or a warning, 1 a fault, 2 unchecked or a usage error.\n\n"
      "Examples:\n  whynan run train.py\n  whynan scan --help");
  const std::map<std::string, Action> actions = {
      {"run", add_run(app, words)},  {"explain", add_explain(app)}, {"report", add_report(app)},
      {"inspect", add_inspect(app)}, {"runs", add_runs(app)},       {"scan", add_scan(app)},
      {"diff", add_diff(app)},       {"export", add_export(app)},   {"instrument", add_instrument(app)},
      {"strip", add_strip(app)},     {"serve", add_serve(app)}};

  if (words.empty()) {
    std::fputs(app.help().c_str(), stderr);
    return kUsageStatus;
  }
  if (!words[0].starts_with('-') && !actions.contains(words[0])) {
    throw std::invalid_argument(
        "there is no command " + words[0] +
        (words[0].ends_with(".py") ? "; to watch it: whynan run " + words[0] : "; whynan --help lists them"));
  }
  std::reverse(words.begin(), words.end());
  try {
    app.parse(words);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageStatus;
  }
  return actions.at(app.get_subcommands()[0]->get_name())();
}

}  // namespace
}  // namespace whynan::cli

int main(int count, char** words) {
  try {
    return whynan::cli::dispatch({words + 1, words + count});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "whynan: %s\n", whynan::escape_controls(error.what()).c_str());
    return whynan::cli::kUsageStatus;
  }
}
