#pragma once

#include "whynan/shadow/lines.h"
#include "whynan/shadow/replay.h"
#include "whynan/shadow/target.h"

namespace whynan::shadow {

// Measures what a narrower type would do to one result, by a replay for each module with only that one in it.
class Advice {
 public:
  Advice(Target target, Lines& lines, int64_t room);

  // Of ranking for one type.
  [[nodiscard]] int64_t work() const { return slice_.work() * std::ssize(modules_); }
  // Empty if a replay failed.
  std::optional<RoundingProfile> rank_modules(DType type);

 private:
  struct Module {
    size_t number = 0;
    uint32_t site = 0;
    bool has_layer = false;
  };

  // The rest is in float32, or in float64 where the program has it so.
  std::optional<HostValues> result_with(std::span<const Module> narrow, DType type);
  std::optional<double> error_with(std::span<const Module> narrow, DType type);

  Target target_;
  Lines& lines_;
  int64_t room_;
  Slice slice_;
  std::vector<Module> modules_;
  HostValues reference_;
};

}  // namespace whynan::shadow
