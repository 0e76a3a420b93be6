#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace whynan {

// Steps as the user gives them, such as "7, 100-200, 1000-/50". By default, all.
class StepSet {
 public:
  StepSet() = default;
  explicit StepSet(std::string_view text);  // throws Error

  [[nodiscard]] bool contains(int64_t step) const;
  [[nodiscard]] bool is_all() const;
  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  struct Range {
    int64_t first = 0;
    int64_t last = INT64_MAX;
    int64_t period = 1;
  };
  static Range parse_range(std::string_view text);

  std::string text_;
  std::vector<Range> solid_{Range{}};  // in order, and apart
  std::vector<Range> periodic_;
};

// What to watch. An op must pass all three.
struct Filters {
  StepSet steps;
  std::vector<std::string> modules;  // none for all, and for the ops outside any module too
  std::vector<std::string> skip_modules;

  [[nodiscard]] bool pass_all() const { return steps.is_all() && modules.empty() && skip_modules.empty(); }
};

// The items between commas, with no space around them and none empty.
std::vector<std::string> split_list(std::string_view text);

// Whether a shell pattern matches the module or graph node at `path`, or one that holds it.
bool covers_module(const std::string& pattern, const std::string& path);

}  // namespace whynan
