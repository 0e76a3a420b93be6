#pragma once

#include <chrono>

#include "whynan/capture/values.h"

namespace whynan {

// For one compiled program: decides which of its suspect calls are run again op by op, and gives their
// outputs origins. A call is suspect if an output is not finite, or a probe inside it has tripped.
class Replays {
 public:
  struct Call {
    const Place& place;
    std::span<Value> inputs;
    std::span<Value> outputs;
    std::span<const int64_t> tripped;
  };

  // A call that looks new always is. One that looks like earlier ones is while time allows, and now and then
  // after that; otherwise its outputs take the origins of the last one replayed.
  bool is_due(const Call& call);
  // `replayed` has a twin for each output. What they do not explain is the compiled code's own doing.
  void settle(const Call& call, std::span<Value> replayed);

 private:
  struct Likeness {
    uint64_t calls = 0;
    std::vector<Values::Origins> origins;
  };

  std::mutex mutex_;
  std::map<std::vector<int64_t>, Likeness> seen_;
  std::chrono::steady_clock::time_point start_;
};

}  // namespace whynan
