#include "whynan/blame/phrases.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

namespace whynan {

std::string number(double value) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value > 0 ? "+inf" : "-inf";
  if (value == 0) return "0";
  const bool is_plain_integer = std::abs(value) >= 1e4 && std::abs(value) < 1e7;
  return is_plain_integer ? fmt::format("{:.0f}", value) : fmt::format("{:.4g}", value);
}

std::string percent(double share) {
  constexpr double kLeastShown = 1e-4;
  constexpr double kLeastWhole = 0.1;
  if (!std::isfinite(share)) return "infinitely far";
  if (share < kLeastShown) return "under 0.01%";
  return share < kLeastWhole ? fmt::format("{:.2g}%", 100 * share) : fmt::format("{:.0f}%", 100 * share);
}

std::string grouped(int64_t count) {
  std::string digits = std::to_string(count);
  for (auto at = std::ssize(digits) - 3; at > (count < 0 ? 1 : 0); at -= 3)
    digits.insert(static_cast<size_t>(at), ",");
  return digits;
}

std::string counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", grouped(count), noun, count == 1 ? "" : "s");
}

std::string size_text(int64_t bytes) {
  if (bytes < 1000) return counted(bytes, "byte");
  double size = static_cast<double>(bytes) / 1000;
  std::string_view prefixes = "kMGTPE";
  for (; size >= 999.5; size /= 1000) prefixes.remove_prefix(1);
  return fmt::format("{:.3g} {}B", size, prefixes[0]);
}

std::string rank_list(std::span<const int64_t> ranks) {
  constexpr size_t kMaxRanges = 12;
  std::vector<std::string> ranges;
  size_t first = 0;
  for (size_t last = 0; last < ranks.size() && ranges.size() < kMaxRanges; ++last) {
    if (last + 1 < ranks.size() && ranks[last + 1] - 1 == ranks[last]) continue;
    ranges.push_back(first == last ? std::to_string(ranks[last])
                                   : fmt::format("{}-{}", ranks[first], ranks[last]));
    first = last + 1;
  }
  return fmt::format("rank{} {}{}", ranks.size() == 1 ? "" : "s", fmt::join(ranges, ", "),
                     first < ranks.size() ? fmt::format(" and {} more", ranks.size() - first) : "");
}

std::string subscript(const Shape& index) {
  return index.empty() ? "" : fmt::format("[{}]", fmt::join(index, ", "));
}

std::string place(std::string_view file, int64_t line) {
  // How a notebook's cell is recorded.
  if (file.starts_with("<cell ") && file.ends_with('>'))
    return fmt::format("{}, line {}", file.substr(1, file.size() - 2), line);
  return fmt::format("{}:{}", file.substr(file.rfind('/') + 1), line);
}

std::string place(const Stack& stack) {
  const Frame* frame = stack.user_frame();
  return frame != nullptr     ? place(frame->file, frame->line)
         : stack.name.empty() ? "an unknown line"
                              : stack.name;
}

}  // namespace whynan
