#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "whynan/libraries/libraries.h"

namespace whynan {

// The gap, with advice, if a command has a launcher such as ssh run a program out of whynan's sight.
// Otherwise empty. It may read the scripts that the command names, from `folder`.
std::string gap_in_command(const Libraries& libraries, const std::vector<std::string>& words,
                           const std::filesystem::path& folder);

}  // namespace whynan
