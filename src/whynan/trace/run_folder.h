#pragma once

#include <filesystem>
#include <string_view>

namespace whynan {

inline constexpr std::string_view kRunsFolder = "whynan-runs";
inline constexpr std::string_view kSpillName = "spill.journal";

bool holds_trace(const std::filesystem::path& folder);

// Creates the folder for a new trace: `out`, or if that is empty the next number in whynan-runs/. A folder
// that cannot be created is returned all the same, and the writer reports it. Throws Error if `out` holds a
// trace.
std::filesystem::path create_run_folder(const std::filesystem::path& out);

// The highest-numbered run in a folder of runs; any other path as it is.
std::filesystem::path latest_run(const std::filesystem::path& path);

}  // namespace whynan
