#pragma once

#include "whynan/blame/report.h"

namespace whynan {

struct TerminalOptions {
  bool colour = false;
  bool show_ignored = false;
};

// Whether the descriptor is a terminal that takes colour, and NO_COLOR is not set.
bool wants_colour(int descriptor);

// One line for a healthy run. Control characters in the user's text are shown, never obeyed.
std::string to_terminal(const Report& report, const TerminalOptions& options = {});

// What was not watched, and how often.
std::string gap_text(const Gap& gap);

}  // namespace whynan
