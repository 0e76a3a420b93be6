#include "whynan/cli/signal_witness.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>

namespace whynan::cli {
namespace {

// systemd and Slurm signal a job's processes one after another.
constexpr std::chrono::nanoseconds kSameSending = std::chrono::milliseconds(100);
// The witness may have been stopped.
constexpr int kAnswerMilliseconds = 2000;

struct Sighting {
  int signal = 0;
  pid_t sender = 0;
  bool is_seen = false;
};

// `pkill whynan` must miss this process, as it misses the program, and `pkill -f train.py` must hit both.
void take_name_of(const std::vector<std::string>& command) {
  prctl(PR_SET_NAME, "signal-witness");
  std::ifstream words("/proc/self/cmdline");
  char* place = program_invocation_name;  // argv[0], which the other words follow
  for (std::string word; std::getline(words, word, '\0'); place += word.size() + 1) {
    if (std::find(command.begin(), command.end(), word) == command.end())
      std::fill_n(place, word.size(), ' ');
  }
}

// Ends when the launcher does, as that closes the socket.
[[noreturn]] void answer_questions(int socket) {
  for (Sighting asked; recv(socket, &asked, sizeof asked, 0) == sizeof asked;) {
    sigset_t wanted;
    sigemptyset(&wanted);
    sigaddset(&wanted, asked.signal);
    const timespec patience{0, kSameSending.count()};
    for (siginfo_t got{}; !asked.is_seen && sigtimedwait(&wanted, &got, &patience) > 0;) {
      asked.is_seen = got.si_pid == asked.sender;
    }
    send(socket, &asked, sizeof asked, MSG_NOSIGNAL);
  }
  _exit(0);
}

bool ask_witness(int socket, const siginfo_t& received) {
  Sighting sighting{received.si_signo, received.si_pid};
  if (send(socket, &sighting, sizeof sighting, MSG_NOSIGNAL) < 0) return false;
  for (pollfd answer{socket, POLLIN}; poll(&answer, 1, kAnswerMilliseconds) > 0;) {
    if (recv(socket, &sighting, sizeof sighting, 0) != sizeof sighting) break;
    if (sighting.signal == received.si_signo) return sighting.is_seen;
  }
  return false;
}

}  // namespace

SignalWitness::SignalWitness(const std::vector<std::string>& command) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) return;
  socket_ = ends[0];
  process_ = fork();
  if (process_ == 0) {
    close(socket_);
    take_name_of(command);
    answer_questions(ends[1]);
  }
  close(ends[1]);
}

SignalWitness::~SignalWitness() {
  close(socket_);
  // If it has ended and been waited for, its pid may be another's.
  if (process_ > 0 && waitpid(process_, nullptr, WNOHANG) == 0 && kill(process_, SIGKILL) == 0)
    waitpid(process_, nullptr, 0);
}

bool SignalWitness::also_got(const siginfo_t& received) {
  Shared& last = last_shared_.at(received.si_signo);
  // `timeout` signals its child and then the group. The witness gets one of the two, and so has the program.
  const bool is_repeat =
      last.sender == received.si_pid && std::chrono::steady_clock::now() - last.when < kSameSending;
  if (!ask_witness(socket_, received)) return is_repeat;
  last = {received.si_pid, std::chrono::steady_clock::now()};
  return true;
}

}  // namespace whynan::cli
