#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <string>
#include <string_view>

namespace whynan {

// Text with its control characters spelled out, so that it cannot steer a terminal.
inline std::string escape_controls(std::string_view text) {
  std::string shown;
  for (size_t at = 0; at < text.size(); ++at) {
    const auto byte = static_cast<unsigned char>(text[at]);
    // U+0080 to U+009F are controls too.
    const bool is_c1 =
        byte == 0xC2 && at + 1 < text.size() && static_cast<unsigned char>(text[at + 1]) < 0xA0;
    if (is_c1) {
      shown += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[++at]));
    } else if (byte < 0x20 || byte == 0x7F) {
      shown += byte == '\t' ? " " : fmt::format("\\x{:02x}", byte);
    } else {
      shown += text[at];
    }
  }
  return shown;
}

// One word of a command that a user may paste into a shell.
inline std::string for_shell(std::string_view word) {
  const auto is_plain = [](unsigned char byte) {
    return std::isalnum(byte) != 0 ||
           std::string_view("_-+./:@").find(static_cast<char>(byte)) != std::string_view::npos;
  };
  if (std::all_of(word.begin(), word.end(), is_plain)) return std::string(word);
  std::string quoted = "'";
  for (const char letter : word) quoted += letter == '\'' ? R"('\'')" : std::string(1, letter);
  return quoted + "'";
}

}  // namespace whynan
