#pragma once

#include "whynan/inspect/page.h"
#include "whynan/inspect/recording.h"

namespace whynan::inspect {

// Runs one command line, and returns false for "exit". Throws Error or std::invalid_argument.
bool interpret(Recording& recording, const std::string& line, Page& page);

}  // namespace whynan::inspect
