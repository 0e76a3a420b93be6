#pragma once

#include <filesystem>
#include <map>
#include <string>

// The list of a folder's journals. It shows that one was removed, or cut between two frames.
namespace whynan {

inline constexpr std::string_view kRosterName = "whynan-journals.txt";

// Says that the journal of `process` exists, and from now on has at least `bytes`.
void add_to_roster(const std::filesystem::path& folder, const std::string& process, size_t bytes = 0);

// The least size of each listed journal, by process.
std::map<std::string, size_t> read_roster(const std::filesystem::path& folder);

}  // namespace whynan
