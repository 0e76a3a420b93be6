#pragma once

#include <functional>
#include <string>
#include <vector>

#include "whynan/cli/output.h"

namespace whynan::cli {

// Runs a command once its options are parsed. It returns the exit status, and throws Error for bad input.
using Action = std::function<int()>;

// Takes the watched program's words out of `words`, so that its flags are never taken for ours.
Action add_run(CLI::App& app, std::vector<std::string>& words);
Action add_diff(CLI::App& app);
Action add_explain(CLI::App& app);
Action add_export(CLI::App& app);
Action add_inspect(CLI::App& app);
Action add_instrument(CLI::App& app);
Action add_report(CLI::App& app);
Action add_runs(CLI::App& app);
Action add_scan(CLI::App& app);
Action add_serve(CLI::App& app);
Action add_strip(CLI::App& app);

}  // namespace whynan::cli
