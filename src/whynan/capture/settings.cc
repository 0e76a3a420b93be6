#include "whynan/capture/settings.h"

#include <fmt/core.h>
#include <re2/re2.h>

#include <charconv>
#include <cmath>

#include "whynan/base/error.h"

namespace whynan {

int64_t parse_size(std::string_view text) {
  static const RE2 kSize(R"(\s*(\d+\.?\d*|\.\d+)\s*(?i:([kmgt])(?:i?b)?|b)?\s*)");
  std::string number;
  std::string unit;
  if (!RE2::FullMatch(text, kSize, &number, &unit))
    throw Error(fmt::format("'{:.80}' is not a size such as 500MB or 2G, or 0 for no cap", text));
  double count = HUGE_VAL;
  std::from_chars(number.data(), number.data() + number.size(), count);
  const size_t power = unit.empty() ? 0 : std::string_view("kmgt").find(static_cast<char>(std::tolower(unit[0]))) + 1;
  const double bytes = std::ceil(std::ldexp(count, 10 * static_cast<int>(power)));
  if (bytes >= 0x1p63) throw Error(fmt::format("'{:.80}' is too large; 0 means no cap", text));
  return static_cast<int64_t>(bytes);
}

}  // namespace whynan
