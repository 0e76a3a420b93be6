#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <vector>

namespace whynan {

// The lines of a source file as it is now, if those that a trace recorded are still there; else none.
inline std::vector<std::string> unchanged_source(const std::string& path,
                                                 const std::map<int64_t, std::string>& recorded) {
  constexpr uintmax_t kMaxBytes = 8 << 20;
  std::error_code error;
  // A trace may come from anyone, so it cannot ask for a file without showing that it knows a line of it.
  if (recorded.empty() || !path.ends_with(".py") || std::filesystem::file_size(path, error) > kMaxBytes)
    return {};
  std::vector<std::string> lines;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) lines.push_back(line);
  for (const auto& [number, source] : recorded) {
    if (number < 1 || number > std::ssize(lines) ||
        lines[number - 1].find(source.substr(0, 100)) == std::string::npos)
      return {};
  }
  return lines;
}

}  // namespace whynan
