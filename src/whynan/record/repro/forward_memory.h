#pragma once

#include <array>
#include <deque>

#include "whynan/record/repro/batch_follower.h"
#include "whynan/record/repro/repro_case.h"
#include "whynan/record/site_table.h"

namespace whynan {

// What a reproducer may want of the latest forward pass, which is over by the time that anything goes wrong:
// its batch, and the inputs of ops whose derivatives have poles. A healthy run pays for these copies, so they
// are held to a small share of the bytes that a step writes anyway, in memory that is used again.
class ForwardMemory {
 public:
  explicit ForwardMemory(const SiteTable& sites) : sites_(sites) {}

  void see(const WhynanCall& raw, const OpCall& call);

  // A copy, which lasts until a few more have been made. Null if the latest pass is not of that step.
  std::shared_ptr<const Batch> batch_of(int64_t step);
  [[nodiscard]] std::optional<ForwardCall> call_of(uint64_t node) const;

  // Each finds the guilty rows, if a loader has said which they are in its data set. The first is for a value
  // that `call` has computed, and the second for one that the batch of that step has brought.
  void find_rows(const OpCall& call, ReproCase& repro_case) const;
  void find_rows_in_batch(int64_t step, ReproCase& repro_case);

 private:
  static constexpr size_t kMaxTensors = 16;
  static constexpr size_t kMaxCalls = 16;

  struct Tensor {
    TensorCopy tensor_copy;
    const void* data = nullptr;
    uint32_t site = 0;
    std::string name;
    bool is_kept = false;
  };
  struct Call {
    uint64_t node = 0;
    std::string spelling;
    std::vector<TensorCopy> inputs;
    std::vector<bool> differentiable;
  };

  void begin_pass(const Moment& moment);
  static bool can_afford(const TensorView& view, int64_t& allowance);
  void keep_batch(const OpCall& call, bool in_module);
  void keep_arguments(const OpCall& call);
  void keep(const OpCall& call, const Operand& input, std::string name);
  [[nodiscard]] std::span<const Tensor> tensors() const {
    return std::span(tensors_).first(std::min(tensor_count_, kMaxTensors));
  }
  void note_indices(const Operand& input);
  void keep_call(const WhynanCall& raw, const OpCall& call);

  const SiteTable& sites_;
  BatchFollower follower_;
  DatasetIndices indices_;
  bool mixes_batches_ = false;
  uint32_t pass_ = 0;
  Moment start_;
  bool is_over_ = true;
  int64_t bytes_written_ = 0;  // by all ops since the pass began
  int64_t batch_allowance_ = 0;
  int64_t call_allowance_ = 0;
  std::array<Tensor, kMaxTensors> tensors_;
  size_t tensor_count_ = 0;  // may exceed the room
  std::deque<std::shared_ptr<const Batch>> copies_;
  std::pair<uint32_t, size_t> copied_;  // the pass and the count of tensors, of the last
  std::array<Call, kMaxCalls> calls_;
  size_t call_count_ = 0;
};

}  // namespace whynan
