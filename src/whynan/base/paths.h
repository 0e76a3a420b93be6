#pragma once

#include <filesystem>

namespace whynan {

// Whether `path` is `folder` or lies in it, once links are followed. Throws filesystem_error.
inline bool is_within(const std::filesystem::path& path, const std::filesystem::path& folder) {
  const auto real = [](const auto& any) { return weakly_canonical(absolute(any)); };
  const std::filesystem::path relative = real(path).lexically_relative(real(folder));
  return !relative.empty() && *relative.begin() != "..";
}

}  // namespace whynan
