#pragma once

#include <algorithm>
#include <cctype>
#include <initializer_list>
#include <string>
#include <string_view>

namespace whynan {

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
    if (std::find(words.begin(), words.end(), word) != words.end()) return true;
    word.clear();
  }
  return false;
}

}  // namespace whynan
