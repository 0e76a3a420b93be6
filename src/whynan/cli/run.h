#pragma once

#include <string>
#include <vector>

#include "whynan/cli/output.h"
#include "whynan/record/settings.h"

namespace whynan::cli {

struct RunOptions {
  std::string out;
  bool joins = false;  // other launchers write to `out` too
  Choices choices;
  OutputOptions output;
  std::vector<std::string> inputs;  // of a model, as NAME=FILE
  std::vector<std::string> command;
  bool debugs = false;     // opens the debugger at a fault
  bool is_module = false;  // the command starts with Python's -m
  bool is_script = false;  // the command starts with a Python file or a model, not a program
};

bool is_model_file(const std::string& path);
int run(RunOptions options);

}  // namespace whynan::cli
