#pragma once

#include <string>

#include "whynan/libraries/toml_parser.h"

namespace whynan {

// An array of entries as one line of text for `parse_library_entries`, which can go to other processes.
// Throws Error, with only the cause, if an entry is bad.
std::string library_entries_as_text(const toml::node& entries);

}  // namespace whynan
