#pragma once

#include <cstdio>
#include <string>

#include "whynan/analysis/report.h"

namespace CLI {
class App;
class Option;
}  // namespace CLI

namespace whynan::cli {

inline constexpr int kUsageStatus = 2;

struct OutputOptions {
  std::string json;
  bool show_ignored = false;
};

void add_output_options(CLI::App& command, OutputOptions& options);
// `--as`, which names a narrower type to try.
CLI::Option* add_narrower_type(CLI::App& command, std::string& type, const std::string& help);

// Prints the report, writes the JSON file if one is asked for, and returns the exit status of the verdict.
int deliver(const Report& report, const OutputOptions& options, std::FILE* stream);

}  // namespace whynan::cli
