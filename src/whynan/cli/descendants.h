#pragma once

#include <sys/types.h>

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

namespace whynan::cli {

// The processes below the launcher, as /proc shows them.
//
// The launcher adopts those whose parent ends, so none gets out of sight. It also keeps the run's variables
// in a file in its memory: a Python whose environment was cleared finds that through its ancestors, and each
// Python that is ready to load whynan adds its pid to it.
class Descendants {
 public:
  // One that is still there when the program has ended.
  struct Leftover {
    pid_t pid = 0;
    bool is_idle = false;  // it is asleep, and has loaded no framework
  };

  // After the run's variables are set, and before the program starts.
  Descendants();

  // Now and then: looks for processes that have loaded a framework without whynan, or run Python elsewhere.
  void look();
  // Whether any is left, and has been using the processor. Call it at short intervals.
  bool are_busy();

  // Those that may yet run a framework's ops: they have loaded one, or are Pythons or shells.
  [[nodiscard]] std::vector<Leftover> leftovers() const;
  // A gap, with advice, for each that `look` found.
  [[nodiscard]] std::vector<std::string> unwatched() const;

 private:
  struct Member {
    int64_t ticks = 0;    // of processor time
    int quiet_looks = 0;  // in a row
    bool has_whynan = false;
  };

  void update();
  [[nodiscard]] std::set<pid_t> ready_pythons() const;

  std::filesystem::path variables_;
  std::set<pid_t> outsiders_;
  std::map<pid_t, Member> members_;
  std::map<pid_t, std::string> unwatched_;
};

}  // namespace whynan::cli
