#pragma once

#include <cstdio>
#include <string>

#include "whynan/base/output.h"
#include "whynan/blame/report.h"

namespace CLI {
class App;
class Option;
}  // namespace CLI

namespace whynan::cli {

inline constexpr int kUsageStatus = 2;

struct OutputOptions {
  std::string json;
  bool show_ignored = false;
  bool makes_folders = false;  // for `json`
};

void add_json_option(CLI::App& command, OutputOptions& options);
// That, and `--show-ignored`.
void add_output_options(CLI::App& command, OutputOptions& options);
// `--as`, which names a narrower type to try.
CLI::Option* add_narrower_type(CLI::App& command, std::string& type, const std::string& help);

// Where a report goes. Make it before the work: it throws Error for a JSON file that must not be written.
class Delivery {
 public:
  Delivery(const OutputOptions& options, const std::vector<std::string>& inputs);

  // Prints the report, writes the JSON file if one is asked for, and returns the exit status of the verdict.
  int deliver(const Report& report, std::FILE* stream) const;

 private:
  bool show_ignored_;
  std::optional<OutputFile> json_;
};

}  // namespace whynan::cli
