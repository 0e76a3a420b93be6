#include "whynan/trace/descendants.h"

#include <fmt/core.h>
#include <re2/re2.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <utility>

#include "whynan/base/file.h"
#include "whynan/base/thresholds.h"
#include "whynan/libraries/launches.h"
#include "whynan/trace/presence.h"

namespace whynan {
namespace {

std::set<pid_t> all_pids() {
  std::set<pid_t> pids;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc", error), end; !error && entry != end;
       entry.increment(error)) {
    if (const auto pid = static_cast<pid_t>(std::strtol(entry->path().filename().c_str(), nullptr, 10)))
      pids.insert(pid);
  }
  return pids;
}

struct Loaded {
  bool has_framework = false;
  bool has_whynan = false;
};

Loaded libraries_of(pid_t pid) {
  static const RE2 kFramework(R"(/(torch/_C\.|tensorflow/python/|jaxlib/|onnxruntime/capi/).*\.so$)");
  Loaded loaded;
  std::ifstream maps(fmt::format("/proc/{}/maps", pid));
  for (std::string line; std::getline(maps, line);) {
    loaded.has_framework = loaded.has_framework || RE2::PartialMatch(line, kFramework);
    loaded.has_whynan = loaded.has_whynan || line.find("/whynan/_core.") != std::string::npos;
  }
  return loaded;
}

std::filesystem::path executable_of(pid_t pid) {
  std::error_code error;
  return std::filesystem::read_symlink(fmt::format("/proc/{}/exe", pid), error);
}

// The program may have closed the descriptor, and opened another with its number.
bool is_our_file(const std::filesystem::path& path) {
  std::error_code error;
  return std::filesystem::read_symlink(path, error).string().starts_with("/memfd:whynan-variables");
}

std::string gap_in_command_of(pid_t pid) {
  std::vector<std::string> words;
  std::ifstream file(fmt::format("/proc/{}/cmdline", pid));
  for (std::string word; std::getline(file, word, '\0');) words.push_back(word);
  // A shell's command may have branches that it never takes.
  if (words.size() > 1 && words[1] == "-c") return "";
  return gap_in_command(Libraries::instance(), words, fmt::format("/proc/{}/cwd", pid));
}

}  // namespace

// python/_whynan_launcher/rejoin.py looks for the file's name.
Descendants::Descendants(std::string advice)
    : advice_(std::move(advice)),
      descriptor_(memfd_create("whynan-variables", MFD_CLOEXEC)),
      variables_(fmt::format("/proc/{}/fd/{}", getpid(), descriptor_)),
      outsiders_(all_pids()) {}

Descendants::~Descendants() {
  if (is_our_file(fmt::format("/proc/self/fd/{}", descriptor_))) close(descriptor_);
}

void Descendants::share_variables() const {
  setenv("WHYNAN_VARIABLES", variables_.c_str(), 1);
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (const std::string_view text = *entry; text.starts_with("WHYNAN_"))
      (void)write_to_descriptor(descriptor_, std::string(text) + '\0');
  }
}

void Descendants::excuse(const std::filesystem::path& file, pid_t pid) {
  if (is_our_file(file)) std::ofstream(file, std::ios::app) << std::to_string(pid) << '\0';
}

void Descendants::update() {
  const std::set<pid_t> pids = all_pids();
  std::erase_if(outsiders_, [&](pid_t pid) { return !pids.contains(pid); });
  std::erase_if(members_, [&](const auto& entry) { return !pids.contains(entry.first); });
  for (const pid_t pid : pids) {
    if (outsiders_.contains(pid) || members_.contains(pid)) continue;
    pid_t ancestor = pid;
    while (ancestor > 0 && ancestor != getpid() && !outsiders_.contains(ancestor))
      ancestor = status_of(ancestor).value_or(ProcessStatus{.parent = -1}).parent;
    // If an ancestor has just ended, the next look will tell.
    if (ancestor == getpid() && pid != ancestor) {
      members_.try_emplace(pid);
    } else if (ancestor >= 0) {
      outsiders_.insert(pid);
    }
  }
}

std::set<pid_t> Descendants::ready_pythons() const {
  std::set<pid_t> pids;
  if (!is_our_file(variables_)) return pids;
  std::ifstream file(variables_);
  for (std::string entry; std::getline(file, entry, '\0');)
    pids.insert(static_cast<pid_t>(std::strtol(entry.c_str(), nullptr, 10)));
  return pids;
}

void Descendants::look() {
  update();
  const std::set<pid_t> ready = ready_pythons();
  for (auto& [pid, member] : members_) {
    // A fork is watched if its parent is.
    if (member.has_whynan || member.is_reported || ready.contains(pid) ||
        status_of(pid).value_or(ProcessStatus{}).is_fork)
      continue;
    const Loaded loaded = libraries_of(pid);
    member.has_whynan = loaded.has_whynan;
    if (loaded.has_whynan) {
      unwatched_.erase(pid);
    } else if (loaded.has_framework) {
      unwatched_.try_emplace(pid, fmt::format("{}, which loaded a framework without whynan; {}",
                                              executable_of(pid).string(), advice_));
    } else if (std::string gap = gap_in_command_of(pid); !gap.empty()) {
      unwatched_.try_emplace(pid, std::move(gap));
    }
  }
}

bool Descendants::are_busy() {
  update();
  bool any = false;
  for (auto& [pid, member] : members_) {
    const ProcessStatus status = status_of(pid).value_or(ProcessStatus{});
    const bool has_run = std::exchange(member.ticks, status.ticks) != status.ticks;
    member.quiet_looks = has_run || status.is_runnable ? 0 : member.quiet_looks + 1;
    any = any || (!status.start_time.empty() && member.quiet_looks < threshold::kQuietLooks);
  }
  return any;
}

std::vector<Descendants::Leftover> Descendants::leftovers() const {
  static const RE2 kInterpreter(R"(python.*|(ba|da|z|k)?sh|busybox)");
  std::vector<Leftover> found;
  for (const auto& [pid, member] : members_) {
    const bool has_framework = libraries_of(pid).has_framework;
    if (has_framework || RE2::FullMatch(executable_of(pid).filename().string(), kInterpreter))
      found.push_back({pid, !has_framework && member.quiet_looks >= threshold::kQuietLooks});
  }
  return found;
}

std::vector<std::string> Descendants::take_unwatched() {
  const std::set<pid_t> ready = ready_pythons();
  std::vector<std::string> gaps;
  for (const auto& [pid, gap] : std::exchange(unwatched_, {})) {
    if (!ready.contains(pid)) gaps.push_back(gap);
    if (members_.contains(pid)) members_[pid].is_reported = true;
  }
  return gaps;
}

}  // namespace whynan
