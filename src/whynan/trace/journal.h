#pragma once

#include <map>
#include <unordered_map>
#include <vector>

#include "whynan/trace/records.h"

namespace whynan {

// All that one process recorded but its events: what a verdict is made from. Fed live or from a file.
struct Journal {
  Process process;
  std::unordered_map<uint32_t, Stack> stacks;
  std::unordered_map<uint32_t, Site> sites;
  std::map<uint64_t, Birth> births;
  std::vector<Sink> sinks;
  std::vector<LossScale> loss_scales;
  Progress progress;

  void add(Record record);

  // An id that was never defined gives an empty site or stack.
  [[nodiscard]] const Site& site(uint32_t id) const;
  [[nodiscard]] const Stack& stack_of(uint32_t site_id) const;
};

}  // namespace whynan
