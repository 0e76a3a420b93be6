#include "whynan/libraries/libraries.h"

#include <fnmatch.h>

#include <algorithm>
#include <filesystem>

namespace whynan {
namespace {

constexpr std::string_view kBuiltInLibraries =
#include "libraries.toml.inc"
    ;

// What follows the last `marker` in `file`.
std::optional<std::string_view> path_after(std::string_view file, std::string_view marker) {
  const size_t at = file.rfind(marker);
  if (at == std::string_view::npos) return std::nullopt;
  return file.substr(at + marker.size());
}

bool matches_any(const std::vector<std::string>& patterns, const std::string& text) {
  return patterns.empty() || std::ranges::any_of(patterns, [&](const std::string& pattern) {
           return fnmatch(pattern.c_str(), text.c_str(), 0) == 0;
         });
}

bool covers(const LibraryEntry& entry, std::string_view path, const std::string& name) {
  return matches_any(entry.files, std::string(path)) && matches_any(entry.names, name);
}

// The path below a package that is not installed. A repository often has its package's name, but no
// __init__.py.
std::optional<std::string_view> path_in_source_package(std::string_view file, const std::string& package) {
  if (file.ends_with("/" + package + ".py")) return file.substr(file.rfind('/') + 1);
  const auto path = path_after(file, "/" + package + "/");
  if (!path) return std::nullopt;
  const std::filesystem::path folder = file.substr(0, file.size() - path->size());
  std::error_code error;
  return exists(folder / "__init__.py", error) ? path : std::nullopt;
}

}  // namespace

Libraries& Libraries::instance() {
  static auto* const libraries = new Libraries;  // never destroyed: ops may run while the process exits
  return *libraries;
}

Libraries::Libraries() : built_in_(parse_library_entries(kBuiltInLibraries)) {}

void Libraries::locate(const std::string& package, const std::string& folder) {
  const std::lock_guard lock(mutex_);
  folders_[package] = folder.ends_with('/') ? folder : folder + '/';
}

void Libraries::add_installation(const std::string& folder) {
  const std::lock_guard lock(mutex_);
  installations_.insert(folder.ends_with('/') ? folder : folder + '/');
}

void Libraries::use_project_entries(std::vector<LibraryEntry> entries) {
  const std::lock_guard lock(mutex_);
  project_entries_ = std::move(entries);
}

std::optional<Libraries::InstalledFile> Libraries::find_installed(std::string_view file) const {
  for (const std::string& folder : installations_) {
    if (!file.starts_with(folder)) continue;
    const std::string_view path = file.substr(folder.size());
    const size_t slash = path.find('/');
    if (slash == std::string_view::npos) return InstalledFile{path.substr(0, path.find('.')), path};
    return InstalledFile{path.substr(0, slash), path.substr(slash + 1)};
  }
  for (const auto& [package, folder] : folders_) {
    if (file.starts_with(folder)) return InstalledFile{package, file.substr(folder.size())};
  }
  return std::nullopt;
}

bool Libraries::is_library(std::string_view file) const {
  const std::lock_guard lock(mutex_);
  return find_installed(file) || file.starts_with("<frozen ");
}

bool Libraries::is_in_package(std::string_view file, std::string_view package) const {
  const std::lock_guard lock(mutex_);
  const auto installed = find_installed(file);
  return installed && installed->package == package;
}

std::vector<LibraryEntry> Libraries::entries_of(LibraryRole role) const {
  const std::lock_guard lock(mutex_);
  std::vector<LibraryEntry> found;
  for (const auto* entries : {&built_in_, &project_entries_}) {
    std::ranges::copy_if(*entries, std::back_inserter(found),
                         [&](const LibraryEntry& entry) { return entry.role == role; });
  }
  return found;
}

bool Libraries::has_role(LibraryRole role, std::string_view file, const std::string& name) const {
  const std::lock_guard lock(mutex_);
  if (const auto installed = find_installed(file)) {
    const auto applies = [&](const LibraryEntry& entry) {
      return entry.role == role && std::ranges::count(entry.packages, installed->package) > 0 &&
             covers(entry, installed->path, name);
    };
    return std::ranges::any_of(built_in_, applies) || std::ranges::any_of(project_entries_, applies);
  }
  return std::ranges::any_of(project_entries_, [&](const LibraryEntry& entry) {
    return entry.role == role && std::ranges::any_of(entry.packages, [&](const std::string& package) {
             const auto path = path_in_source_package(file, package);
             return path && covers(entry, *path, name);
           });
  });
}

}  // namespace whynan
