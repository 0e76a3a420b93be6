#pragma once

#include "whynan/report/terminal.h"

namespace whynan::terminal {

// The whole of a report that has a post-mortem. It fits on a screen, however many checkpoints there are.
std::string post_mortem_page(const Report& report, bool colour);

}  // namespace whynan::terminal
