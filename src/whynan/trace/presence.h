#pragma once

#include <chrono>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>

#include "whynan/trace/records.h"

namespace whynan {

inline constexpr std::string_view kPresenceSuffix = ".running";
// The launcher leaves such a file, named with a pid after one of these, for a process that outlives the
// program.
inline constexpr std::string_view kLeftoverPrefix = "left-";
inline constexpr std::string_view kIdleLeftoverPrefix = "left-idle-";

struct ProcessStatus {
  int parent = 0;
  bool is_runnable = false;
  bool is_fork = false;  // it still runs its parent's program
  int64_t ticks = 0;     // of processor time
  // Tells a process from a later one with its pid. Empty once it is dying, which takes a large one long.
  std::string start_time;
};
// Nothing if /proc does not show the process.
std::optional<ProcessStatus> status_of(int pid);

// A file that names the process that writes a journal. A lock would need a descriptor, which the program may
// close and its children would inherit.
class Presence {
 public:
  Presence(const std::filesystem::path& folder, const std::string& process);
  ~Presence();
  Presence(const Presence&) = delete;
  Presence& operator=(const Presence&) = delete;

  // Other machines and containers cannot see the process, and go by the file's age.
  void renew();
  // True once: the process has yet to be added to the folder's roster.
  bool needs_listing() { return !std::exchange(is_listed_, true); }

 private:
  std::filesystem::path path_;
  int pid_;
  bool is_listed_ = false;
  std::chrono::steady_clock::time_point renewed_ = std::chrono::steady_clock::now();
};

void note_presence(const std::filesystem::path& folder, const std::string& process, int pid);
bool is_present(const std::filesystem::path& folder, const std::string& process);

// How a process that is no longer present came to its end.
enum class Departure : uint8_t {
  kFinished,
  kStopped,  // the program asked it to, as a pool does with its workers
  kKilled,
};
Departure departure_of(const std::filesystem::path& folder, const std::string& process);
// Counts every process of this machine that has ended abruptly as stopped.
void note_all_stopped(const std::filesystem::path& folder);
// Whether the program ended because it was asked to, as by Ctrl-C or a scheduler's time limit.
bool was_stopped(const Run& run);

}  // namespace whynan
