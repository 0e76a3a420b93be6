#pragma once

#include <array>
#include <deque>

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

 private:
  static constexpr size_t kMaxTensors = 16;
  static constexpr size_t kMaxCalls = 16;

  struct Tensor {
    TensorCopy tensor_copy;
    const void* data = nullptr;
    uint32_t site = 0;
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
  void keep_call(const WhynanCall& raw, const OpCall& call);

  const SiteTable& sites_;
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
