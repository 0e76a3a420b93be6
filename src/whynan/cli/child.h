#pragma once

#include <string>
#include <vector>

#include "whynan/trace/descendants.h"

namespace whynan::cli {

struct Ending {
  int status = 0;  // as a shell gives it: 128 + the signal, if there was one
  int signal = 0;
  bool handled_stop = false;  // we were asked to stop, and the program then ended in a way of its own
  std::vector<Descendants::Leftover> leftovers;
  std::vector<std::string> unwatched;  // programs that loaded a framework without whynan
};

// WHYNAN_PYTHON or WHYNAN_PACKAGE, which the package's command sets. Throws Error without it.
std::string from_launcher(const char* name);

// Runs a program on our terminal and waits for it. It gets each signal once, whether that was sent to us or
// to the whole job, and it dies if we are killed. Processes that it leaves behind get a few seconds to end or
// fall asleep. Throws Error if it cannot be started.
Ending run_child(const std::vector<std::string>& command);

// Dies of the signal that ended the program, or else returns its status. A shell stops a loop at Ctrl-C only
// if the command died of it.
int end_like(const Ending& ending);

// Turns this process into the launcher's interpreter, which exits with `module`'s `main(*arguments)`. Throws
// Error if it cannot be started.
[[noreturn]] void become_python(const std::string& module, std::vector<std::string> arguments);

}  // namespace whynan::cli
