#include "whynan/cli/child.h"

#include <fmt/core.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <cstring>

#include "whynan/base/error.h"

namespace whynan::cli {
namespace {

std::vector<char*> argv_of(const std::vector<std::string>& command) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (const std::string& word : command) arguments.push_back(const_cast<char*>(word.c_str()));
  arguments.push_back(nullptr);
  return arguments;
}

}  // namespace

std::string from_launcher(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr)
    throw Error("this needs the whynan Python package: start it by the package's `whynan` command");
  return value;
}

Ending run_child(const std::vector<std::string>& command) {
  const std::vector<char*> arguments = argv_of(command);
  sigset_t awaited;
  sigset_t original;
  sigemptyset(&awaited);
  for (const int number : {SIGCHLD, SIGINT, SIGQUIT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2})
    sigaddset(&awaited, number);
  std::signal(SIGCHLD, SIG_DFL);  // if it were ignored, the child's status would be lost
  sigprocmask(SIG_BLOCK, &awaited, &original);

  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &original);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
  pid_t child = 0;
  const int error = posix_spawnp(&child, arguments[0], nullptr, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  if (error != 0) throw Error(fmt::format("{}: cannot be run: {}", command[0], std::strerror(error)));

  int status = 0;
  while (waitpid(child, &status, WNOHANG) != child) {
    siginfo_t received{};
    const int number = sigwaitinfo(&awaited, &received);
    // The terminal signals its whole group, so the child has that one already.
    if (number > 0 && number != SIGCHLD && received.si_code != SI_KERNEL) kill(child, number);
  }
  // What is still pending was meant for the child; a new signal may stop the analysis.
  for (const timespec none{}; sigtimedwait(&awaited, nullptr, &none) > 0;) {
  }
  sigprocmask(SIG_SETMASK, &original, nullptr);
  return WIFSIGNALED(status) ? Ending{128 + WTERMSIG(status), WTERMSIG(status)} : Ending{WEXITSTATUS(status)};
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
  throw Error(fmt::format("{}: cannot be run: {}", python, std::strerror(errno)));
}

}  // namespace whynan::cli
