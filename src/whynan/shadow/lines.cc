#include "whynan/shadow/lines.h"

#include <algorithm>

#include "whynan/libraries/libraries.h"

namespace whynan::shadow {

size_t Lines::number_of(const std::string& name, int64_t line) {
  return numbers_.try_emplace({name, line}, numbers_.size()).first->second;
}

const Lines::Facts& Lines::facts(uint32_t site) {
  const auto [entry, is_new] = by_site_.try_emplace(site);
  Facts& facts = entry->second;
  if (!is_new) return facts;
  const Stack stack = stack_of_(site);
  facts.is_node = stack.runtime == Runtime::kOnnx;
  for (const Frame& frame : stack.frames) {
    if (!facts.is_node &&
        !Libraries::instance().has_role(LibraryRole::kFramework, frame.file, frame.function)) {
      facts.lines.push_back(number_of(frame.file, frame.line));
    }
  }
  if (facts.lines.empty()) facts.lines.push_back(number_of(stack.name, -1));
  const std::string module = stack.module();
  facts.module = module.empty() ? facts.lines.front() : number_of(module, -1);
  return facts;
}

bool Lines::is_under(uint32_t site, Line line) {
  const std::vector<Line>& lines = facts(site).lines;
  return std::ranges::find(lines, line) != lines.end();
}

}  // namespace whynan::shadow
