#pragma once

#include "whynan/replay/compiled_call.h"
#include "whynan/replay/replayer.h"

namespace whynan {

// Watches the calls of one compiled program, for every runtime.
//
// Compiled code shows only its results and its probes. A call is suspect if one of those is not finite. It is
// then run again op by op, by the adapter's Replayer, so that lineage sees the birth; the real outputs take
// their origins from their twins in the replay. A call that looks like an earlier one takes that one's
// origins instead. In a program that can hide harm, calls that look fine get spot checks.
//
// A replay is not the call: a compiler may keep a wider type, or fuse an overflow away. So where the call's
// results were finite, what the replay finds counts only if it ends in the same results.
class CompiledProgram {
 public:
  struct Facts {
    std::string name;    // as in "the inside of NAME"
    std::string advice;  // how to watch it if it cannot be replayed
    ReplayCache::Program size;
    bool has_float16 = false;
    // As an ONNX model: it may later run on kernels that do not hide what this processor's do. So harm that
    // only the replay meets is reported too.
    bool is_portable = false;
    // What a call is listed as if it gets no spot check, where that is not for want of a probe. It is empty
    // if such a call is fully checked, and spot checks only look for what other hardware would do.
    std::optional<std::string> gap;
  };

  enum class Outcome : uint8_t {
    kStoodIn,      // it was not replayed, and has the origins of an earlier call
    kExplained,    // by a replay
    kUnexplained,  // the call itself stands for the ops that were not seen
  };

  explicit CompiledProgram(Facts facts) : facts_(std::move(facts)), cache_(facts_.size) {}

  [[nodiscard]] bool can_hide_harm() const { return facts_.size.risk != Risk::kNone; }
  // For a call that looks fine. If the answer is no and the risk is common, the call is a gap.
  bool is_spot_check_due(std::span<const ReplayCache::Input> inputs);
  // For a suspect call, or for one whose replay `is_due` in any case. Gives its outputs their origins.
  Outcome examine(CompiledCall& call, Replayer& replayer, bool is_due);
  // The call has raised an error. If an op has refused a NaN, it will do so again in a replay.
  void failed(Replayer& replayer);

 private:
  bool stand_in(CompiledCall& call, const ReplayCache::Signature& signature);
  bool accept(const CompiledCall& call, Replay& replay, HeldSinks& held) const;
  void note_obstacle(const CompiledCall& call, const std::string& obstacle) const;

  Facts facts_;
  ReplayCache cache_;
  std::atomic<int> failures_ = 0;
};

// Follows a call's non-finite outputs from its inputs, with no replay.
void follow_as_one_op(CompiledCall& call);

}  // namespace whynan
