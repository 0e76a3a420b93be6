#pragma once

#include <filesystem>
#include <vector>

namespace whynan {

struct StoredRun {
  std::filesystem::path folder;
  std::vector<std::filesystem::path> parts;  // the folder itself, or one in it for each machine
  std::filesystem::file_time_type last_write;
};

// The traces directly in a folder, the oldest first. Links are left out. Throws Error if it cannot be listed.
std::vector<StoredRun> stored_runs(const std::filesystem::path& runs);

// Whether any process still writes to it, if only a worker that has outlived its program.
bool is_in_use(const StoredRun& run);

// Removes the files that whynan wrote, and the folder if that leaves it empty. Throws Error if one cannot be
// removed, or if the journals cannot be read, since then it may be no trace.
void remove_run(const StoredRun& run);

}  // namespace whynan
