#pragma once

#include <algorithm>
#include <cctype>
#include <initializer_list>
#include <string>
#include <string_view>

namespace whynan {

inline bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

inline std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n\f\v";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

inline std::string lowered(std::string text) {
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

// RealDiv is real_div, and Conv2D is conv2d.
inline std::string snake_case(std::string_view name) {
  const auto is_lower = [&](size_t at) {
    return at < name.size() && std::islower(static_cast<unsigned char>(name[at])) != 0;
  };
  std::string words;
  for (size_t at = 0; at < name.size(); ++at) {
    const bool is_upper = std::isupper(static_cast<unsigned char>(name[at])) != 0;
    if (at > 0 && is_upper && (is_lower(at - 1) || is_lower(at + 1))) words += '_';
    words += name[at];
  }
  return lowered(std::move(words));
}

// Whether source text holds one of the lower-case `words` as a whole run of letters, in any case: NEG_INF and
// -np.inf hold "inf", and "info" does not.
inline bool mentions(std::string_view text, std::initializer_list<std::string_view> words) {
  std::string word;
  for (size_t position = 0; position <= text.size(); ++position) {
    const auto letter = static_cast<unsigned char>(position < text.size() ? text[position] : ' ');
    if (std::isalpha(letter) != 0) {
      word += static_cast<char>(std::tolower(letter));
      continue;
    }
    if (is_one_of(word, words)) return true;
    word.clear();
  }
  return false;
}

}  // namespace whynan
