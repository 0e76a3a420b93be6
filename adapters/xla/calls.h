#pragma once

#include <deque>

#include "ffi.h"
#include "samples.h"
#include "steps.h"
#include "whynan/replay/value_call.h"

namespace whynan::xla {

using Trips = std::vector<CompiledCall::Trip>;

// A compiled program. On the CPU, it ends by handing its inputs, its outputs and its probed values to
// `handle`. On another device it returns a summary of them, which leads to `passed` or to `check_copies`.
struct Program {
  Place place;                // backward if it returns gradients
  std::vector<DType> dtypes;  // of all three, in that order
  std::vector<Shape> shapes;  // of the inputs and the outputs
  size_t inputs = 0;
  size_t outputs = 0;
  std::vector<size_t> telling;  // if these outputs are finite, all are
  int64_t ops = 0;
  std::vector<std::pair<int64_t, int64_t>> gradients;  // each site, and how many times in a row
  std::vector<size_t> weights;  // among the inputs, if it does nothing with them but take one gradient
  bool updates = false;         // the weights of its gradient
  bool is_one_op = false;  // as the program sees it; what it makes of a gradient is then part of an update
  bool adds = false;       // to a weight, which ends the update
};

// A call that has to be looked at op by op. XLA may reuse the memory, so these are copies.
struct Suspect {
  int64_t program = 0;
  std::vector<std::string> contents;  // the inputs, then the outputs
  std::vector<uintptr_t> homes;
  Trips tripped;
};

class Calls {
 public:
  static Calls& instance();
  // An XLA FFI handler. Its one attribute is the number that `define` gave.
  static void* handle(ffi::CallFrame* frame) noexcept;

  int64_t define(Program program);
  // For these two, no home ever stands for a second array.
  // A call whose values stay on their device. It has `largest` for each telling output, and needs no replay.
  void passed(int64_t number, const std::vector<uintptr_t>& homes, const std::vector<double>& largest);
  // Copies of a call's inputs and outputs, and for each probe any value with the same classes.
  void check_copies(int64_t number, std::span<Value> values);
  // Where the values are that the last gradient was taken for.
  void set_weights(std::vector<uintptr_t> homes);
  bool is_weight(uintptr_t home);
  std::vector<Suspect> take_suspects();
  [[nodiscard]] bool has_suspects() const { return has_suspects_; }
  // Whether a call has ended on this thread since this was last asked. XLA runs small ones on the caller's.
  static bool take_ended();
  // Programs that were compiled under a watch may outlive it.
  void set_watching(bool watching);
  Samples& samples() { return samples_; }
  Steps& steps() { return steps_; }

 private:
  Calls();

  void check(int64_t number, std::span<ffi::Buffer* const> buffers);
  const Program& program_of(int64_t number);
  void check_values(int64_t number, std::span<Value> values, bool has_unique_homes);
  void note_weights(const Program& program, std::span<const Value> inputs, bool has_unique_homes);
  bool moves_weight(const Program& program, std::span<const Value> inputs);
  bool passes(const Program& program, std::span<Value> inputs, std::span<Value> outputs);
  void keep_suspect(int64_t number, std::span<const Value> values, Trips tripped);

  Samples samples_;
  Steps steps_;
  std::mutex mutex_;
  std::deque<Program> programs_;
  std::vector<uintptr_t> weights_;  // sorted
  std::vector<Suspect> suspects_;
  std::atomic<bool> has_suspects_ = false;
  std::atomic<bool> watching_ = false;
};

}  // namespace whynan::xla
