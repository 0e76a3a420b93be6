#pragma once

#include "whynan/lineage/lineage.h"
#include "whynan/record/device/backlog.h"
#include "whynan/record/journal_writer.h"
#include "whynan/record/tracked_storage.h"

namespace whynan {

// Tensors on a device that are judged again and again, such as weights.
struct HeldTensors {
  SinkKind kind = SinkKind::kUnknown;
  std::vector<std::string> names;
  std::shared_ptr<PendingDeviceOp> op;  // they are its inputs
};

// Takes the ops that touch a device. Each is probed on its stream, and lineage follows it once the results
// are in. Every operand has been enrolled. Not thread-safe.
class DeviceOps {
 public:
  DeviceOps(Lineage& lineage, std::function<JournalWriter&()> journal_writer, device::Backend& backend,
            StreamOf stream_of);

  [[nodiscard]] Backlog& backlog() { return backlog_; }
  [[nodiscard]] bool is_capturing(std::span<const Operand> operands) const;

  // Reads what the op will overwrite.
  std::shared_ptr<PendingDeviceOp> before(OpCall& call);
  // `started` is from `before`, or null. Outputs are read to `depth`, and integers only if `all_types`.
  void after(OpCall& call, std::shared_ptr<PendingDeviceOp> started, device::Depth depth, bool all_types,
             bool has_event);
  void failed(OpCall& call);

  // Null unless the same tensors can be judged again with no look at them.
  std::shared_ptr<HeldTensors> judge(HeldTensors tensors, const Moment& now, std::span<Operand> live);
  void judge_again(std::shared_ptr<HeldTensors> tensors, const Moment& now);
  // Gives `use` a copy of each operand, with its health.
  void measure(std::span<Operand> tensors, std::function<void(std::span<const Operand>)> use);

 private:
  std::shared_ptr<PendingDeviceOp> start(std::span<Operand> inputs, const Moment& now);
  std::shared_ptr<PendingDeviceOp> start_and_scan(std::span<Operand> inputs, const Moment& now,
                                                  bool even_if_told);
  void probe(OpCall& call, const std::shared_ptr<PendingDeviceOp>& op, device::Depth depth, bool all_types);
  void follow(PendingDeviceOp& op, OpTraits traits, const Moment& moment, bool lands_on_host);

  Lineage& lineage_;
  std::function<JournalWriter&()> journal_writer_;
  Backlog backlog_;
  std::vector<OutputView> output_views_;
};

}  // namespace whynan
