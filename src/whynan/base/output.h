#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "whynan/base/draft.h"
#include "whynan/base/file.h"

// What the commands' output options write through. A path is checked before the work, and again before it is
// written. An output appears whole or not at all. All of it throws WriteError.
namespace whynan {

// A file that replaces no input, and no other file unless that is empty or of its own kind.
// Pipes, terminals and paths like /dev/stdout are written to as they are.
class OutputFile {
 public:
  struct Rules {
    std::string kind;                                              // as in "it is not KIND"
    std::function<bool(const std::filesystem::path&)> is_of_kind;  // by its content
    std::vector<std::filesystem::path> inputs;                     // files or folders
    bool makes_folders = false;
    std::filesystem::perms mode = kOrdinaryFile;  // unless it replaces a file, whose mode it keeps
  };

  OutputFile(std::filesystem::path path, Rules rules);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] bool is_stream() const;
  void check() const;

  void write(std::string_view bytes) const;
  // `fill` gets an empty file to append to.
  void write_with(const std::function<void(const std::filesystem::path&)>& fill) const;

 private:
  void check_existing(const std::filesystem::path& target) const;
  void write_to_stream(std::string_view bytes) const;

  std::filesystem::path path_;
  Rules rules_;
};

// A folder that is made, or that gains files. It replaces nothing.
class OutputFolder {
 public:
  struct Rules {
    std::vector<std::filesystem::path> inputs;
    std::string why_empty;   // if it has to be new or empty: the rest of "PATH: is not empty"
    bool is_private = true;  // whether what it gains is for the owner alone
  };

  OutputFolder(std::filesystem::path path, Rules rules);

  // Where the files are to be made.
  [[nodiscard]] std::filesystem::path draft() const { return draft_->path() / "output"; }
  void publish() const;

 private:
  void check() const;

  std::filesystem::path path_;
  Rules rules_;
  std::optional<DraftFolder> draft_;
};

}  // namespace whynan
