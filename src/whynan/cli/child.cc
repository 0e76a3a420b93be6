#include "whynan/cli/child.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "whynan/base/error.h"
#include "whynan/cli/signal_witness.h"
#include "whynan/trace/presence.h"

namespace whynan::cli {
namespace {

// Importing a framework takes longer.
constexpr auto kLeftoverPeriod = std::chrono::milliseconds(20);
// What is still busy then counts as at work, so waiting longer could only improve the verdict.
constexpr auto kLeftoverPatience = std::chrono::seconds(10);

std::vector<char*> argv_of(const std::vector<std::string>& command) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (const std::string& word : command) arguments.push_back(const_cast<char*>(word.c_str()));
  arguments.push_back(nullptr);
  return arguments;
}

Error cannot_run(const std::string& program, int error) {
  return Error(fmt::format("{}: cannot be run: {}", program, std::strerror(error)));
}

// Blocks every signal, so that the launcher can take them one by one.
class BlockedSignals {
 public:
  // If SIGCHLD were ignored, the child's status would be lost.
  BlockedSignals() : on_child_(std::signal(SIGCHLD, SIG_DFL)) {
    sigfillset(&all_);
    sigprocmask(SIG_BLOCK, &all_, &original_);
  }
  BlockedSignals(const BlockedSignals&) = delete;
  BlockedSignals& operator=(const BlockedSignals&) = delete;
  ~BlockedSignals() {
    // What is still pending was meant for the child; a new signal may stop the analysis.
    for (const timespec none{}; sigtimedwait(&all_, nullptr, &none) > 0;) continue;
    restore();
  }

  void restore() const {
    std::signal(SIGCHLD, on_child_);
    sigprocmask(SIG_SETMASK, &original_, nullptr);
  }
  // Its number is 0 if none has come in that time, which is under a second.
  [[nodiscard]] siginfo_t next(std::chrono::nanoseconds patience) const {
    siginfo_t received{};
    const timespec limit{0, patience.count()};
    return sigtimedwait(&all_, &received, &limit) > 0 ? received : siginfo_t{};
  }

 private:
  sighandler_t on_child_;
  sigset_t all_{};
  sigset_t original_{};
};

pid_t start_child(const std::vector<std::string>& command, const BlockedSignals& signals) {
  const std::vector<char*> arguments = argv_of(command);
  const pid_t launcher = getpid();
  std::array<int, 2> failure{};  // exec closes it, or else the child writes its errno there
  if (pipe2(failure.data(), O_CLOEXEC) != 0) throw cannot_run(command[0], errno);
  const pid_t child = fork();
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);  // the one way to pass on SIGKILL
    if (getppid() != launcher) _exit(1);
    signals.restore();
    execvp(arguments[0], arguments.data());
    const int error = errno;
    _exit(write(failure[1], &error, sizeof error) < 0 ? 2 : 1);
  }
  int error = errno;
  close(failure[1]);
  const bool has_failed = child < 0 || read(failure[0], &error, sizeof error) > 0;
  close(failure[0]);
  if (has_failed) throw cannot_run(command[0], error);
  return child;
}

void pass_on(const siginfo_t& received, pid_t child, SignalWitness& witness) {
  if (!witness.also_got(received)) {
    // A program that signals its parent means the process that started us.
    const pid_t receiver = received.si_pid == child ? getppid() : child;
    if (receiver > 0) kill(receiver, received.si_signo);
  } else if (getpgrp() == getpid() && getpgid(child) == child) {
    // Unwatched, the program would have led this group, and asking for one of its own would change nothing.
    killpg(child, received.si_signo);
  }
}

void take_default_action(int signal) {
  sigset_t one;
  sigset_t before;
  sigemptyset(&one);
  sigaddset(&one, signal);
  std::signal(signal, SIG_DFL);
  sigprocmask(SIG_UNBLOCK, &one, &before);
  raise(signal);
  sigprocmask(SIG_SETMASK, &before, nullptr);
}

bool is_end_request(int signal) { return signal == SIGINT || signal == SIGTERM || signal == SIGHUP; }
bool is_stop_request(int signal) { return signal == SIGTSTP || signal == SIGTTIN || signal == SIGTTOU; }

Ending wait_for(pid_t child, const BlockedSignals& signals, SignalWitness& witness,
                Descendants& descendants) {
  bool is_stopped = false;
  bool was_asked_to_end = false;
  int stop_request = 0;
  while (true) {
    int status = 0;
    for (pid_t changed = 0; (changed = waitpid(-1, &status, WNOHANG | WUNTRACED | WCONTINUED)) > 0;) {
      if (changed != child) continue;  // the witness, or one that we have adopted
      if (WIFEXITED(status)) return {.status = WEXITSTATUS(status), .handled_stop = was_asked_to_end};
      if (WIFSIGNALED(status)) return {128 + WTERMSIG(status), WTERMSIG(status)};
      is_stopped = WIFSTOPPED(status);
    }
    // The shell waits for us to stop, which we do only if the program does.
    if (is_stopped && stop_request != 0) take_default_action(std::exchange(stop_request, 0));
    const siginfo_t received = signals.next(Descendants::kLookPeriod);
    if (received.si_signo == 0) descendants.look();
    if (received.si_signo == 0 || received.si_signo == SIGCHLD) continue;
    if (is_stop_request(received.si_signo)) stop_request = received.si_signo;
    if (received.si_signo == SIGCONT) stop_request = 0;
    was_asked_to_end = was_asked_to_end || is_end_request(received.si_signo);
    pass_on(received, child, witness);
  }
}

// Helpers end soon after the program, and a trainer that was just started shows itself.
void wait_for_leftovers(const BlockedSignals& signals, Descendants& descendants) {
  const auto deadline = std::chrono::steady_clock::now() + kLeftoverPatience;
  while (descendants.are_busy() && std::chrono::steady_clock::now() < deadline) {
    if (is_end_request(signals.next(kLeftoverPeriod).si_signo)) return;
    while (waitpid(-1, nullptr, WNOHANG) > 0) continue;
  }
}

}  // namespace

std::string from_launcher(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr)
    throw Error("this needs the whynan Python package: start it by the package's `whynan` command");
  return value;
}

Ending run_child(const std::vector<std::string>& command) {
  const BlockedSignals signals;
  SignalWitness witness(command);
  prctl(PR_SET_CHILD_SUBREAPER, 1);  // so that one whose parent ends stays in sight
  Descendants descendants("install whynan there, and do not start it with -S");
  descendants.share_variables();
  Ending ending = wait_for(start_child(command, signals), signals, witness, descendants);
  if (!was_stopped({.exit_status = ending.status})) {
    wait_for_leftovers(signals, descendants);
    descendants.look();
    ending.leftovers = descendants.leftovers();
  }
  ending.unwatched = descendants.take_unwatched();
  return ending;
}

int end_like(const Ending& ending) {
  if (ending.signal != 0) {
    prctl(PR_SET_DUMPABLE, 0);  // or our core file would replace the program's
    take_default_action(ending.signal);
  }
  return ending.status;
}

void become_python(const std::string& module, std::vector<std::string> arguments) {
  const std::string python = from_launcher("WHYNAN_PYTHON");
  // The working folder leaves the path first, or a grpc.py of the user's would be imported.
  const std::string program = fmt::format(
      "import sys; sys.path = [entry for entry in sys.path if entry]\n"
      "from {} import main; sys.exit(main(*sys.argv[1:]))",
      module);
  arguments.insert(arguments.begin(), {python, "-c", program});
  execv(python.c_str(), argv_of(arguments).data());
  throw cannot_run(python, errno);
}

}  // namespace whynan::cli
