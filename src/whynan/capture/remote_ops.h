#pragma once

#include "whynan/capture/backlog.h"
#include "whynan/capture/journal_keeper.h"
#include "whynan/capture/tracked_storage.h"
#include "whynan/lineage/lineage.h"

namespace whynan {

// Tensors on a device that are judged again and again, such as weights.
struct HeldTensors {
  SinkKind kind = SinkKind::kUnknown;
  std::vector<std::string> names;
  std::shared_ptr<LateOp> op;  // they are its inputs
};

// Takes the ops that touch a device. Each is probed on its stream, and lineage follows it once the results
// are in. Every operand has been enrolled. Not thread-safe.
class RemoteOps {
 public:
  RemoteOps(Lineage& lineage, std::function<JournalKeeper&()> keeper, device::Backend& backend,
            StreamOf stream_of);

  [[nodiscard]] Backlog& backlog() { return backlog_; }
  [[nodiscard]] bool is_capturing(std::span<const Operand> operands) const;

  // Reads what the op will overwrite.
  std::shared_ptr<LateOp> before(OpCall& call);
  // `started` is from `before`, or null. Outputs are read to `depth`, and integers only if `all_types`.
  void after(OpCall& call, std::shared_ptr<LateOp> started, device::Depth depth, bool all_types,
             bool has_event);
  void failed(OpCall& call, std::string message);

  // Null unless the same tensors can be judged again with no look at them.
  std::shared_ptr<HeldTensors> judge(HeldTensors tensors, const Moment& now, std::span<Operand> live);
  void judge_again(std::shared_ptr<HeldTensors> tensors, const Moment& now);
  // Gives `use` the largest finite magnitude of each tensor.
  void measure(std::span<Operand> tensors, std::function<void(std::span<const double>)> use);

 private:
  std::shared_ptr<LateOp> start(std::span<Operand> inputs, const Moment& now);
  std::shared_ptr<LateOp> start_and_scan(std::span<Operand> inputs, const Moment& now, bool even_if_told);
  void probe(OpCall& call, const std::shared_ptr<LateOp>& op, device::Depth depth, bool all_types);
  void follow(LateOp& op, OpTraits traits, const Moment& moment, bool lands_on_host);

  Lineage& lineage_;
  std::function<JournalKeeper&()> keeper_;
  Backlog backlog_;
  std::vector<OutputView> output_views_;
};

}  // namespace whynan
