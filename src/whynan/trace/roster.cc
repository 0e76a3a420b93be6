#include "whynan/trace/roster.h"

#include <fmt/core.h>

#include <algorithm>
#include <fstream>

#include "whynan/base/file.h"
#include "whynan/trace/run_folder.h"

namespace whynan {

void add_to_roster(const std::filesystem::path& folder, const std::string& process, size_t bytes) {
  (void)append_to_file(folder / kRosterName, fmt::format("{} {}\n", process, bytes), trace_file_mode(folder));
}

std::map<std::string, size_t> read_roster(const std::filesystem::path& folder) {
  std::map<std::string, size_t> sizes;
  if (std::error_code error; !std::filesystem::is_regular_file(folder / kRosterName, error)) return sizes;
  std::ifstream lines(folder / kRosterName);
  std::string process;
  for (size_t bytes = 0; lines >> process >> bytes;) sizes[process] = std::max(sizes[process], bytes);
  return sizes;
}

}  // namespace whynan
