#pragma once

#include <filesystem>

namespace whynan {

// Whether `path` is `folder` or lies in it, once links are followed. Throws filesystem_error.
inline bool is_within(const std::filesystem::path& path, const std::filesystem::path& folder) {
  const auto real = [](const auto& any) { return weakly_canonical(absolute(any)); };
  const std::filesystem::path relative = real(path).lexically_relative(real(folder));
  return !relative.empty() && *relative.begin() != "..";
}

// By inode, or by name if they are not there yet. A text that cannot be a path equals nothing.
inline bool is_same_file(const std::filesystem::path& a, const std::filesystem::path& b) try {
  if (exists(a) && exists(b)) return equivalent(a, b);
  return weakly_canonical(absolute(a)) == weakly_canonical(absolute(b));
} catch (const std::filesystem::filesystem_error&) {
  return false;
}

inline std::filesystem::path without_final_slash(const std::filesystem::path& path) {
  return path.has_filename() ? path : path.parent_path();
}

}  // namespace whynan
