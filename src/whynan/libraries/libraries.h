#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace whynan {

// What a library's code does for the program. docs/configuration.md and libraries.toml explain each.
enum class LibraryRole : uint8_t {
  kOptimizer,
  kLoader,
  kMetric,
  kValidator,
  kDensity,
  kDryRun,
  kLineSearch,
  kAccumulator,
  kScalerSkip,
  kStepCounter,
  kInitializer,
  kEngine,
  kDerivative,
  kOpWrapper,
  kComposite,
  kOwnTest,
  kReduction,
  kReader,
  kPipeline,
  kFramework,
  kLauncher,
  kUtility,
};
inline constexpr std::array<std::string_view, 22> kLibraryRoleNames = {
    "optimizer",   "loader",      "metric",      "validator",    "density",     "dry-run",
    "line-search", "accumulator", "scaler-skip", "step-counter", "initializer", "engine",
    "derivative",  "op-wrapper",  "composite",   "own-test",     "reduction",   "reader",
    "pipeline",    "framework",   "launcher",    "utility"};

// Files and names are shell patterns, in which `*` crosses folders. An empty list matches all.
struct LibraryEntry {
  LibraryRole role{};
  std::vector<std::string> packages;
  std::vector<std::string> files;  // below the package's folder; for kLauncher, the scripts that it is given
  std::vector<std::string> names;  // of functions, or of variables or commands where the role has those
};

// From TOML with an array of tables called `libraries`. Throws Error, with only the cause.
std::vector<LibraryEntry> parse_library_entries(std::string_view text);

// Says whether a stack frame is a library's, and what that library does there.
//
// The knowledge is in libraries.toml, which is built in, and in the entries of the user's project. An entry
// names a package first, and only then files and functions in it. A file belongs to a package if it lies in
// that package's folder of an installation, or where an adapter has found the package. So the user's own
// optimizers/train.py or load() never has a role, unless the user's own entry names its package.
//
// Thread-safe.
class Libraries {
 public:
  static Libraries& instance();
  Libraries();

  // A package may be imported from anywhere, as from a source build. "" is the standard library.
  void locate(const std::string& package, const std::string& folder);
  // A folder that packages are installed in, as site-packages is. Its name says nothing.
  void add_installation(const std::string& folder);
  // In place of those of the last call.
  void use_project_entries(std::vector<LibraryEntry> entries);

  // Whether it is installed code, and not the user's own.
  [[nodiscard]] bool is_library(std::string_view file) const;
  [[nodiscard]] bool is_in_package(std::string_view file, std::string_view package) const;
  [[nodiscard]] bool has_role(LibraryRole role, std::string_view file, const std::string& name) const;
  [[nodiscard]] std::vector<LibraryEntry> entries_of(LibraryRole role) const;

 private:
  struct InstalledFile {
    std::string_view package;
    std::string_view path;  // below the package's folder
  };
  [[nodiscard]] std::optional<InstalledFile> find_installed(std::string_view file) const;

  mutable std::mutex mutex_;
  std::vector<LibraryEntry> built_in_;
  std::vector<LibraryEntry> project_entries_;
  std::map<std::string, std::string> folders_;           // by package; each ends in a slash
  std::set<std::string, std::greater<>> installations_;  // likewise; one inside another comes first
};

}  // namespace whynan
