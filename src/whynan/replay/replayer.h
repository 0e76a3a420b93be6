#pragma once

#include <optional>
#include <string>
#include <vector>

#include "whynan/record/recorder.h"

namespace whynan {

// One run of a call again, op by op. What a replay is asked to do otherwise than the call belongs here.
struct Trial {
  // If set, the harm that the replay finds is kept here, until its results show that the call met it too.
  HeldSinks* held = nullptr;

  // For a replayer that runs the ops on another thread than it was called on.
  void join() const { Recorder::hold_sinks(held); }
};

// What came of a trial. Its tensors last until the replayer runs again.
struct Replay {
  std::vector<Operand> twins;  // one for each output of the call, or none
  std::vector<Operand> alive;  // with no twins, the tensors that it had
  std::string obstacle;        // why it stopped or never began; empty if it ran to the end
  int64_t ops = 0;             // how many it ran, if that is known
  bool is_exact = true;        // it had the call's own inputs and random numbers
  bool can_redraw = false;     // another trial would draw other random numbers, and have no other effect
  // The op that refused an argument which the compiled code takes, as a label that is out of range.
  std::optional<Place> refused_at;
};

// All that an adapter adds for a replay: it runs the ops of one call again, and shows each to the recorder.
// It must not change anything that the program can see. CompiledProgram decides when, and reads the outcome.
class Replayer {
 public:
  virtual ~Replayer() = default;
  virtual Replay run(const Trial& trial) = 0;
};

}  // namespace whynan
