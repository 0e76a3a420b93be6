#pragma once

#include <sys/types.h>

#include <array>
#include <chrono>
#include <csignal>
#include <string>
#include <vector>

namespace whynan::cli {

// Tells whether a signal was sent to the launcher alone, or to its whole job.
//
// A process cannot see that by itself, so an idle child stands beside the program, in the same process group
// and with the same words on its command line. If a signal reaches that child, it has reached the program
// too.
class SignalWitness {
 public:
  // The caller has all signals blocked. If no process can be started, every signal counts as the launcher's.
  explicit SignalWitness(const std::vector<std::string>& command);
  ~SignalWitness();
  SignalWitness(const SignalWitness&) = delete;
  SignalWitness& operator=(const SignalWitness&) = delete;

  // Call it once for each signal that the launcher takes.
  bool also_got(const siginfo_t& received);

 private:
  struct Shared {
    pid_t sender = 0;
    std::chrono::steady_clock::time_point when;
  };

  pid_t process_ = -1;
  int socket_ = -1;
  std::array<Shared, NSIG> last_shared_{};
};

}  // namespace whynan::cli
