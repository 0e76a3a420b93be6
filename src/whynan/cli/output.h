#pragma once

#include <cstdio>
#include <string>

#include "whynan/analysis/report.h"

namespace whynan::cli {

inline constexpr int kUsageStatus = 2;

struct OutputOptions {
  std::string json;
  bool show_ignored = false;
};

// Prints the report, writes the JSON file if one is asked for, and returns the exit status of the verdict.
int deliver(const Report& report, const OutputOptions& options, std::FILE* stream);

}  // namespace whynan::cli
