#pragma once

#include <sys/types.h>

#include <chrono>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

namespace whynan {

// The processes below this one, as /proc shows them: those of `whynan run`, or of a `watch` block.
//
// It keeps a file in memory, to which each Python that is ready to load whynan adds its pid.
class Descendants {
 public:
  // One that is still there when the program has ended.
  struct Leftover {
    pid_t pid = 0;
    bool is_idle = false;  // it is asleep, and has loaded no framework
  };

  static constexpr std::chrono::milliseconds kLookPeriod{200};

  // Before any is started. `advice` is for one that has loaded a framework without whynan.
  explicit Descendants(std::string advice);
  ~Descendants();
  Descendants(const Descendants&) = delete;
  Descendants& operator=(const Descendants&) = delete;

  // The value for WHYNAN_VARIABLES.
  [[nodiscard]] const std::filesystem::path& file() const { return variables_; }
  // Sets that variable, and puts the run's others into the file. A Python whose environment was cleared finds
  // them there, through its ancestors.
  void share_variables() const;
  // For a process that loads a framework, and runs none of the program's ops.
  static void excuse(const std::filesystem::path& file, pid_t pid);

  // Now and then: looks for those that have loaded a framework without whynan, or run a program elsewhere.
  void look();
  // As of the last look.
  [[nodiscard]] bool empty() const { return members_.empty(); }
  // Whether any is left, and has been using the processor. Call it at short intervals.
  bool are_busy();

  // Those that may yet run a framework's ops: they have loaded one, or are Pythons or shells.
  [[nodiscard]] std::vector<Leftover> leftovers() const;
  // A gap, with advice, for each that `look` has found since the last call.
  std::vector<std::string> take_unwatched();

 private:
  struct Member {
    int64_t ticks = 0;    // of processor time
    int quiet_looks = 0;  // in a row
    bool has_whynan = false;
    bool is_reported = false;
  };

  void update();
  [[nodiscard]] std::set<pid_t> ready_pythons() const;

  std::string advice_;
  int descriptor_;
  std::filesystem::path variables_;
  std::set<pid_t> outsiders_;
  std::map<pid_t, Member> members_;
  std::map<pid_t, std::string> unwatched_;
};

}  // namespace whynan
