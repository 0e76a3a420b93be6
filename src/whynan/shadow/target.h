#pragma once

#include <optional>

#include "whynan/health/difference.h"
#include "whynan/shadow/graph.h"

namespace whynan::shadow {

// Some of a value's elements. The strides and the offset count elements.
struct Part {
  Shape shape;
  Shape strides;
  int64_t offset = 0;

  static Part whole(const Value& value) { return {{value.elements}, {1}}; }
};

// Empty if either could not be read.
std::optional<Difference> compare(const HostValues& values, const HostValues& reference, const Part& part);

// A value at a sink, with what its error is measured against.
struct Target {
  RoundingSink sink = RoundingSink::kResult;
  uint32_t site = 0;  // of the sink
  Value* value = nullptr;
  Part part;
  HostValues real;   // if there are none, a replay in the program's own types stands for them
  double floor = 0;  // the least size that the true values are taken to have

  // Relative, in the way that suits the sink.
  [[nodiscard]] double error_in(const Difference& difference) const;
  [[nodiscard]] bool is_spoilt(const Difference& difference) const;
};

}  // namespace whynan::shadow
