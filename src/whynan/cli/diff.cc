#include "whynan/cli/diff.h"

#include <fmt/core.h>

#include <CLI/CLI.hpp>

#include "whynan/analysis/diff/diff.h"
#include "whynan/base/error.h"
#include "whynan/cli/commands.h"
#include "whynan/formats/import/import.h"
#include "whynan/formats/weights/weights.h"
#include "whynan/scan/compare.h"

namespace whynan::cli {
namespace {

struct DiffCommand {
  std::string a;
  std::string b;
  std::optional<double> rtol;
  std::optional<double> atol;
  OutputOptions output;
};

int run_diff(const DiffCommand& command) {
  for (const std::optional<double>& tolerance : {command.rtol, command.atol}) {
    if (tolerance && !(*tolerance >= 0)) throw Error(fmt::format("a tolerance cannot be {}", *tolerance));
  }
  const Delivery delivery(command.output, {command.a, command.b});
  Report report = diff_report(command.a, command.b, command.rtol, command.atol);
  // A row for each site of a run would bury the finding. The HTML page has them.
  if (!weights::holds_weights(command.a)) report.tensors = nullptr;
  return delivery.deliver(report, stdout);
}

}  // namespace

Report diff_report(const std::string& a, const std::string& b, std::optional<double> rtol,
                   std::optional<double> atol) {
  for (const std::string& path : {a, b}) {
    if (std::error_code error; !std::filesystem::exists(path, error))
      throw Error(path + ": no such file or folder");
  }
  const bool is_weights = weights::holds_weights(a);
  if (is_weights != weights::holds_weights(b)) {
    throw Error(fmt::format("{} holds weights and {} does not: diff takes two runs, or two weight files",
                            is_weights ? a : b, is_weights ? b : a));
  }
  if (is_weights) return compare_weights(a, b, rtol, atol);
  Trace one = open_job({a});
  Trace other = open_job({b});
  return diff_traces(one, other, {rtol, atol.value_or(0)});
}

Action add_diff(CLI::App& app) {
  auto options = std::make_shared<DiffCommand>();
  CLI::App& command = *app.add_subcommand("diff", "Find where two runs, or two weight files, first part");
  command.add_option("A", options->a, "A trace, a tfdbg dump, or weights")->required();
  command.add_option("B", options->b, "Another of the same kind")->required();
  command.add_option("--rtol", options->rtol, "The relative tolerance (default: what suits the types)");
  command.add_option("--atol", options->atol, "A difference up to this size is always allowed");
  add_json_option(command, options->output);
  command.footer(
      "Examples:\n  whynan diff whynan-runs/0006 whynan-runs/0007\n"
      "  whynan diff model.safetensors converted.gguf --rtol 1e-2");
  return [options] { return run_diff(*options); };
}

}  // namespace whynan::cli
