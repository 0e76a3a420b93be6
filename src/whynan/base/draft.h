#pragma once

#include <csignal>
#include <filesystem>
#include <string>
#include <string_view>

namespace whynan {

inline constexpr std::string_view kDraftPrefix = ".whynan-";

// A hidden, private folder in which an output is made before it gets its name. What is left in it is removed
// with this object, or when a signal such as Ctrl-C ends the process. It sets signal handlers, so it is only
// for whynan's own processes, and for one thread.
class DraftFolder {
 public:
  // Throws filesystem_error.
  explicit DraftFolder(const std::filesystem::path& parent);
  ~DraftFolder();
  DraftFolder(const DraftFolder&) = delete;
  DraftFolder& operator=(const DraftFolder&) = delete;

  [[nodiscard]] std::filesystem::path path() const { return path_; }

 private:
  static void remove_all_and_die(int number);

  std::string path_;
  const DraftFolder* outer_;
  sigset_t handled_{};
};

}  // namespace whynan
