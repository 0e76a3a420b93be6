#include "whynan/tables/staged_folder.h"

#include <fmt/core.h>

#include <vector>

#include "whynan/base/error.h"
#include "whynan/base/file.h"

namespace whynan::tables {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void refuse_unwritable(const fs::path& path, std::error_code error) {
  throw WriteError(fmt::format("{}: cannot be written: {}", path.string(), error.message()));
}

}  // namespace

// The stage is inside the folder, which may be a mount point or have a read-only parent.
StagedFolder::StagedFolder(fs::path folder) : folder_(std::move(folder)), stage_(folder_ / "_unfinished") {
  make_folders(folder_);
  std::error_code error;
  // Of two exports that start together, only one creates the stage.
  if (fs::is_empty(folder_, error) && fs::create_directory(stage_, error)) return;
  if (error) refuse_unwritable(folder_, error);
  throw Error(fmt::format(
      "{}: is not empty, and a query would mix its files with the new ones; choose another folder",
      folder_.string()));
}

StagedFolder::~StagedFolder() {
  std::error_code ignored;
  fs::remove_all(stage_, ignored);
}

void StagedFolder::publish() const {
  const std::vector<fs::path> parts(fs::directory_iterator(stage_), {});
  for (const fs::path& part : parts) {
    std::error_code error;
    fs::rename(part, folder_ / part.filename(), error);
    if (error) refuse_unwritable(folder_ / part.filename(), error);
  }
}

}  // namespace whynan::tables
