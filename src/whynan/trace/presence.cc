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
constexpr std::string_view kStoppedLine = "stopped";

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

std::string start_time(int pid) {
  const std::optional<ProcessStatus> status = status_of(pid);
  return status ? status->start_time : std::string(kUnknownWord);
}

}  // namespace

std::optional<ProcessStatus> status_of(int pid) {
  constexpr size_t kParentField = 1;  // these count from the state, after the name
  constexpr size_t kFlagsField = 6;
  constexpr size_t kUserTimeField = 11;
  constexpr size_t kSystemTimeField = 12;
  constexpr size_t kStartField = 19;
  constexpr size_t kSignalsField = 28;
  constexpr uint64_t kForkedWithNoExec = 0x40;
  constexpr uint64_t kExitingOrSignalled = 0x404;
  std::string line;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", pid)), line, '\0');
  const size_t name_end = line.rfind(')');
  if (name_end == std::string::npos) return std::nullopt;
  std::istringstream words(line.substr(name_end + 1));
  const std::vector<std::string> fields(std::istream_iterator<std::string>(words), {});
  if (fields.size() <= kSignalsField) return std::nullopt;
  const auto number = [&](size_t field) { return std::strtoull(fields[field].c_str(), nullptr, 10); };
  const bool is_dying = fields[0] == "Z" || (number(kFlagsField) & kExitingOrSignalled) != 0 ||
                        (number(kSignalsField) & (1U << (SIGKILL - 1U))) != 0;
  return ProcessStatus{static_cast<int>(number(kParentField)), fields[0] == "R" || fields[0] == "D",
                       (number(kFlagsField) & kForkedWithNoExec) != 0,
                       static_cast<int64_t>(number(kUserTimeField) + number(kSystemTimeField)),
                       is_dying ? "" : fields[kStartField]};
}

void note_presence(const fs::path& folder, const std::string& process, int pid) {
  (void)append_to_file(presence_path(folder, process),
                       fmt::format("{} {} {}\n", pid_space(), pid, start_time(pid)), trace_file_mode(folder));
}

Presence::Presence(const fs::path& folder, const std::string& process)
    : path_(presence_path(folder, process)), pid_(getpid()) {
  note_presence(folder, process, pid_);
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

Departure departure_of(const fs::path& folder, const std::string& process) {
  const fs::path path = presence_path(folder, process);
  if (std::error_code error; !fs::is_regular_file(path, error)) return Departure::kFinished;
  std::ifstream lines(path);
  std::string line;
  std::getline(std::getline(lines, line), line);
  return line == kStoppedLine ? Departure::kStopped : Departure::kKilled;
}

void note_all_stopped(const fs::path& folder) {
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const fs::path& path = entry.path();
    if (path.extension() != kPresenceSuffix || !fs::is_regular_file(entry.symlink_status(error))) continue;
    std::string space;
    std::ifstream(path) >> space;
    if (space == pid_space() && !is_present(folder, path.stem()))
      (void)append_to_file(path, fmt::format("{}\n", kStoppedLine));
  }
}

bool was_stopped(const Run& run) {
  constexpr int kSignalled = 128;  // a shell adds this to the signal that ended its command
  constexpr int kTimedOut = 124;   // the status of `timeout`, which sends SIGTERM
  const int64_t status = run.exit_status.value_or(0);
  return status == kSignalled + SIGINT || status == kSignalled + SIGTERM || status == kSignalled + SIGHUP ||
         status == kTimedOut;
}

}  // namespace whynan
