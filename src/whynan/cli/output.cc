#include "whynan/cli/output.h"

#include <fmt/core.h>
#include <sys/stat.h>

#include <CLI/CLI.hpp>
#include <cstring>
#include <fstream>

#include "whynan/base/inert.h"
#include "whynan/report/json.h"
#include "whynan/report/terminal.h"

namespace whynan::cli {
namespace {

bool is_stderr(std::FILE* stream) {
  struct stat ours {};
  struct stat errors {};
  return fstat(fileno(stream), &ours) == 0 && fstat(fileno(stderr), &errors) == 0 &&
         ours.st_dev == errors.st_dev && ours.st_ino == errors.st_ino;
}

}  // namespace

void add_output_options(CLI::App& command, OutputOptions& options) {
  command.add_option("--json", options.json, "Also write the report to this file, as JSON")
      ->type_name("FILE");
  command.add_flag("--show-ignored", options.show_ignored, "List the non-finite values that did no harm");
}

CLI::Option* add_narrower_type(CLI::App& command, std::string& type, const std::string& help) {
  return command.add_option("--as", type, help)
      ->type_name("TYPE")
      ->check(CLI::IsMember({"float16", "bfloat16", "float8_e4m3fn"}));
}

int deliver(const Report& report, const OutputOptions& options, std::FILE* stream) {
  const std::string text = to_terminal(report, {wants_colour(fileno(stream)), options.show_ignored});
  bool delivered =
      std::fwrite(text.data(), 1, text.size(), stream) == text.size() && std::fflush(stream) == 0;
  // A report that goes to a file or a pipe must not take the errors out of sight.
  if (!is_stderr(stream)) {
    for (const std::string& error : report.errors) fmt::print(stderr, "whynan: {}\n", inert(error));
  }
  if (!options.json.empty()) {
    std::ofstream file(options.json);
    if (!(file << to_json(report) << std::flush)) {
      fmt::print(stderr, "whynan: {}: cannot be written: {}\n", options.json, std::strerror(errno));
      delivered = false;
    }
  }
  if (!report.errors.empty()) return kUsageStatus;
  if (report.verdict == Verdict::kFault) return 1;
  return report.verdict == Verdict::kUnchecked || !delivered ? kUsageStatus : 0;
}

}  // namespace whynan::cli
