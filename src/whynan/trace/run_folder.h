#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

namespace whynan {

inline constexpr std::string_view kRunsFolder = "whynan-runs";
inline constexpr std::string_view kSpillName = "spill.journal";
inline constexpr std::string_view kNotesName = "unwatched.txt";
// An empty file, named with a user's id after this, says that the user shares the trace with those who may
// join.
inline constexpr std::string_view kSharingPrefix = "shared-by-";
// A file is written as KEY.draft before it replaces another.
inline constexpr std::string_view kDraftSuffix = ".draft";

bool holds_trace(const std::filesystem::path& folder);

// Creates the private folder for a new trace: `out`, or if that is empty the next number in whynan-runs/, or
// failing that a temporary one. If there is none, the writer reports it. Throws Error if `out` cannot be
// written, or holds a trace that is not to be joined.
std::filesystem::path create_run_folder(const std::filesystem::path& out, bool joins = false);

// The mode for a trace's files. They are private, but in a joined folder all who may write must read them
// too.
std::filesystem::perms trace_file_mode(const std::filesystem::path& folder);

// The highest-numbered run in a folder of runs; any other path as it is.
std::filesystem::path latest_run(const std::filesystem::path& path);
// That, or its subfolders if they hold the trace: one for each machine of a job.
std::vector<std::filesystem::path> folders_of_run(const std::filesystem::path& path);

std::filesystem::path segment_path(const std::filesystem::path& folder, std::string_view process, int number);
// Readers see the old file or the new one, whenever `process` is killed.
std::error_code replace_file(const std::filesystem::path& path, std::string_view process,
                             std::string_view bytes);

// For a file's name. A pid alone repeats across containers and machines that share the folder.
std::string unique_key(std::string_view prefix);

}  // namespace whynan
