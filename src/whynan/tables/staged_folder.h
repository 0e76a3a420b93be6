#pragma once

#include <filesystem>

namespace whynan::tables {

// Keeps an export's files out of sight until all are written, so that no query reads half of one.
class StagedFolder {
 public:
  // Throws Error unless `folder` is empty or can be created.
  explicit StagedFolder(std::filesystem::path folder);
  // Removes what was not published.
  ~StagedFolder();
  StagedFolder(const StagedFolder&) = delete;
  StagedFolder& operator=(const StagedFolder&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return stage_; }
  // Moves what is in path() to the folder. Throws WriteError.
  void publish() const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path stage_;
};

}  // namespace whynan::tables
