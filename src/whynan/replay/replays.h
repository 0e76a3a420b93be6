#pragma once

#include "whynan/record/values.h"
#include "whynan/replay/replay_cache.h"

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

  explicit Replays(ReplayCache::Program program) : cache_(program) {}

  void count_ops(int64_t ops) { cache_.count_ops(ops); }
  // For a call that is not suspect.
  bool is_spot_check_due(std::span<const Value> inputs);
  // See ReplayCache. If not, the outputs have taken the origins of the last call that was.
  bool is_due(const Call& call);
  // `replayed` has a twin for each output. What they do not explain is the compiled code's own doing.
  void settle(const Call& call, std::span<Value> replayed);

 private:
  ReplayCache cache_;
};

}  // namespace whynan
