#include "whynan/cli/output.h"

#include <fmt/core.h>

#include <cstring>
#include <fstream>

#include "whynan/report/json.h"
#include "whynan/report/terminal.h"

namespace whynan::cli {

int deliver(const Report& report, const OutputOptions& options, std::FILE* stream) {
  const std::string text = to_terminal(report, {wants_colour(fileno(stream)), options.show_ignored});
  bool delivered =
      std::fwrite(text.data(), 1, text.size(), stream) == text.size() && std::fflush(stream) == 0;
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
