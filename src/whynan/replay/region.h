#pragma once

#include "whynan/record/c_api.h"
#include "whynan/replay/replay_cache.h"

namespace whynan {

// One direction of a compiled region, in a runtime whose tensors are written in place. It records each call
// as one op, says which calls to run again op by op, and hands what a replay has found to the real outputs.
//
// A call's `op` is not used, and any `running_node` marks it as a derivative. What it has written in place is
// among its outputs, and no output shares its storage with an input.
class Region {
 public:
  struct Replay {
    std::span<const WhynanOperand> twins;   // none, or one for each output; a scalar where there is none
    std::span<const WhynanOperand> others;  // what was alive where the replay stopped
    bool has_ended = false;                 // it did not stop on the way, and was not left out
    bool is_exact = false;                  // it did so on the same values and random numbers
  };

  Region(int64_t ops, Risk risk) : cache_({ops, risk}) {}

  // False if the call is to be replayed. It is then recorded by `settle`.
  bool passes(const WhynanCall& call);
  // Whether the replay has an origin for each non-finite output.
  static bool explains(const WhynanCall& call, const Replay& replay);
  void settle(const WhynanCall& call, const Replay& replay);

 private:
  ReplayCache cache_;
};

}  // namespace whynan
