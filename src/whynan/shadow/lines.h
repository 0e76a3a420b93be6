#pragma once

#include <functional>
#include <map>
#include <unordered_map>

#include "whynan/trace/records.h"

namespace whynan::shadow {

// Numbers the places that a user could widen or keep wide: lines of source, and modules.
class Lines {
 public:
  using Line = size_t;

  explicit Lines(std::function<Stack(uint32_t site)> stack_of) : stack_of_(std::move(stack_of)) {}

  // The innermost one outside the framework. An ONNX model has no source, so there it is the node.
  Line line_of(uint32_t site) { return facts(site).lines.front(); }
  bool is_node(uint32_t site) { return facts(site).is_node; }
  // Whether the site is on that line, or in a function that it calls.
  bool is_under(uint32_t site, Line line);
  // The same number for all sites of one module. One that is in no module goes by its line.
  size_t module_of(uint32_t site) { return facts(site).module; }

 private:
  struct Facts {
    std::vector<Line> lines;  // innermost first
    size_t module = 0;
    bool is_node = false;
  };
  const Facts& facts(uint32_t site);
  size_t number_of(const std::string& name, int64_t line);

  std::function<Stack(uint32_t)> stack_of_;
  std::unordered_map<uint32_t, Facts> by_site_;
  std::map<std::pair<std::string, int64_t>, size_t> numbers_;
};

}  // namespace whynan::shadow
