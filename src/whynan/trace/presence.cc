#include "whynan/trace/presence.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <fstream>
#include <iterator>
#include <sstream>
#include <vector>

#include "whynan/base/file.h"
#include "whynan/trace/run_folder.h"

namespace whynan {
namespace {

namespace fs = std::filesystem;

constexpr auto kRenewalPeriod = std::chrono::seconds(5);
// Network file systems cache a file's time for up to a minute.
constexpr auto kLongestSilence = std::chrono::minutes(2);
constexpr std::string_view kUnknownWord = "?";

fs::path presence_path(const fs::path& folder, const std::string& process) {
  return folder / (process + std::string(kPresenceSuffix));
}

// Where a pid means what it does here: this boot of this machine, and this container.
std::string pid_space() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code error;
  const fs::path container = fs::read_symlink("/proc/self/ns/pid", error);
  return boot.empty() || error ? std::string(kUnknownWord) : boot + container.string();
}

// Tells a process from a later one with its pid. Empty once it is dying, which takes a large one long.
std::string start_time(int pid) {
  constexpr size_t kFlagsField = 6;  // these count from the state, after the name
  constexpr size_t kStartField = 19;
  constexpr size_t kSignalsField = 28;
  constexpr uint64_t kExitingOrSignalled = 0x404;
  std::string line;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", pid)), line, '\0');
  const size_t name_end = line.rfind(')');
  if (name_end == std::string::npos) return std::string(kUnknownWord);
  std::istringstream words(line.substr(name_end + 1));
  const std::vector<std::string> fields(std::istream_iterator<std::string>(words), {});
  if (fields.size() <= kSignalsField) return std::string(kUnknownWord);
  const auto has = [&](size_t field, uint64_t bits) {
    return (std::strtoull(fields[field].c_str(), nullptr, 10) & bits) != 0;
  };
  const bool is_dying = has(kFlagsField, kExitingOrSignalled) || has(kSignalsField, 1U << (SIGKILL - 1U));
  return is_dying ? "" : fields[kStartField];
}

}  // namespace

Presence::Presence(const fs::path& folder, const std::string& process)
    : path_(presence_path(folder, process)), pid_(getpid()) {
  (void)append_to_file(path_, fmt::format("{} {} {}\n", pid_space(), pid_, start_time(pid_)),
                       trace_file_mode(folder));
}

Presence::~Presence() {
  if (getpid() == pid_) unlink(path_.c_str());
}

void Presence::renew() {
  const auto now = std::chrono::steady_clock::now();
  if (now < renewed_ + kRenewalPeriod) return;
  renewed_ = now;
  utimensat(AT_FDCWD, path_.c_str(), nullptr, 0);
}

bool is_present(const fs::path& folder, const std::string& process) {
  const fs::path path = presence_path(folder, process);
  std::error_code error;
  if (!fs::is_regular_file(path, error)) return false;
  std::string space;
  std::string started;
  int pid = 0;
  std::ifstream(path) >> space >> pid >> started;
  if (pid > 0 && space != kUnknownWord && space == pid_space()) {
    if (kill(pid, 0) != 0 && errno == ESRCH) return false;
    const std::string now = start_time(pid);
    if (now != kUnknownWord) return !now.empty() && now == started;  // /proc may hide other users' processes
  }
  const fs::file_time_type renewed = fs::last_write_time(path, error);
  return !error && fs::file_time_type::clock::now() - renewed < kLongestSilence;
}

}  // namespace whynan
