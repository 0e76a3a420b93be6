#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

// Which files of an output folder are checkpoints and logs, of which run, and in what order.
namespace whynan::post_mortem {

namespace fs = std::filesystem;

// The number in a checkpoint's name, and what the word before it says that it counts. The surest is last.
struct Numbering {
  enum Unit : uint8_t { kUnknown, kModel, kSave, kEpoch, kStep };

  Unit unit = kUnknown;
  int64_t number = 0;
};

// A folder, or files side by side.
struct CheckpointFiles {
  fs::path path;
  std::vector<fs::path> files;  // none if it is the whole folder
  std::optional<Numbering> numbering;
};

struct RunFiles {
  fs::path home;
  std::vector<CheckpointFiles> checkpoints;  // by number; then those that have none
  std::vector<fs::path> event_files;         // the oldest first
  std::vector<fs::path> trainer_states;      // those outside its checkpoints
};

struct JobFolder {
  std::vector<RunFiles> runs;
  std::vector<std::string> errors;
};

inline constexpr std::string_view kTrainerState = "trainer_state.json";

// Takes folders and files. It reads no more than the start of a file.
JobFolder find_runs(std::span<const fs::path> paths);

}  // namespace whynan::post_mortem
