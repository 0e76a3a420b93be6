#include "whynan/record/filters.h"

#include <fmt/core.h>
#include <fnmatch.h>
#include <re2/re2.h>

#include <algorithm>

#include "whynan/base/error.h"
#include "whynan/base/words.h"

namespace whynan {

std::vector<std::string> split_list(std::string_view text) {
  std::vector<std::string> items;
  while (!text.empty()) {
    const std::string_view item = text.substr(0, text.find(','));
    text.remove_prefix(std::min(text.size(), item.size() + 1));
    if (!trimmed(item).empty()) items.emplace_back(trimmed(item));
  }
  return items;
}

StepSet::Range StepSet::parse_range(std::string_view text) {
  static const RE2 kRange(R"((\d{1,18})\s*(?:(-)\s*(\d{1,18})?\s*(?:/\s*(\d{1,18}))?)?)");
  std::string first;
  std::string dash;
  std::string last;
  std::string period;
  if (!RE2::FullMatch(text, kRange, &first, &dash, &last, &period))
    throw Error(fmt::format("'{:.80}' is not a step or a range such as 7, 100-200, 500- or 0-/10", text));
  Range range{.first = std::stoll(first)};
  if (dash.empty()) range.last = range.first;
  if (!last.empty()) range.last = std::stoll(last);
  if (!period.empty()) range.period = std::stoll(period);
  if (range.last < range.first) throw Error(fmt::format("'{:.80}' ends before it begins", text));
  if (range.period == 0) throw Error(fmt::format("'{:.80}' has a period of 0", text));
  return range;
}

StepSet::StepSet(std::string_view text) : text_(text), solid_() {
  std::vector<Range> ranges;
  for (const std::string& item : split_list(text)) ranges.push_back(parse_range(item));
  if (ranges.empty()) throw Error("no step is given; 0- stands for all");
  std::sort(ranges.begin(), ranges.end(), [](const Range& a, const Range& b) { return a.first < b.first; });
  for (const Range& range : ranges) {
    if (range.period > 1) {
      periodic_.push_back(range);
    } else if (!solid_.empty() && range.first - 1 <= solid_.back().last) {
      solid_.back().last = std::max(solid_.back().last, range.last);
    } else {
      solid_.push_back(range);
    }
  }
}

bool StepSet::contains(int64_t step) const {
  const auto holds = [step](const Range& range) {
    return range.first <= step && step <= range.last && (step - range.first) % range.period == 0;
  };
  const auto next = std::partition_point(solid_.begin(), solid_.end(),
                                         [step](const Range& range) { return range.last < step; });
  return (next != solid_.end() && holds(*next)) || std::any_of(periodic_.begin(), periodic_.end(), holds);
}

bool StepSet::is_all() const {
  return !solid_.empty() && solid_[0].first == 0 && solid_[0].last == INT64_MAX;
}

bool covers_module(const std::string& pattern, const std::string& path) {
  for (size_t end = 0;; ++end) {
    end = path.find_first_of("./", end);
    const std::string holder = path.substr(0, end);
    // A name may have brackets of its own.
    if (holder == pattern || fnmatch(pattern.c_str(), holder.c_str(), 0) == 0) return true;
    if (end == std::string::npos) return false;
  }
}

}  // namespace whynan
