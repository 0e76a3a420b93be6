#pragma once

#include <map>

#include "tape.h"

namespace whynan::torch_adapter {

// The ops of one CUDA graph, on a tape that lasts. The kernels that set its flags, and those that save what
// it overwrites, are captured along with the program's, so each run of the graph renews both. Not
// thread-safe.
class CapturedGraph {
 public:
  // Before an op, and after it. Nothing here waits, which would spoil the capture.
  void prepare(const Arguments& arguments);
  void append(const c10::OperatorHandle& op, const Arguments& arguments, Results results,
              const CallFacts& facts);
  void end_capture();

  // If not, it has an op that cannot be run again.
  [[nodiscard]] bool is_whole() const { return is_whole_; }
  // What it leaves behind: its live results, and what it writes of other tensors.
  [[nodiscard]] std::vector<at::Tensor> outputs() const;

  enum Finding : uint8_t { kFinite, kAsBefore, kNewsInOutput, kNewsInHazard };
  // After a run. It waits.
  Finding read_flags();

  Tape tape;

 private:
  std::map<c10::ScalarType, std::vector<at::Tensor>> hazard_flags_;  // until the capture ends
  at::Tensor flags_;                                                 // those of hazards come first
  size_t hazard_count_ = 0;
  std::vector<int8_t> last_classes_;  // of the flags
  int64_t repeats_ = 0;
  bool is_whole_ = true;
};

}  // namespace whynan::torch_adapter
