#pragma once

#include <forward_list>

#include "whynan/health/device/job.h"
#include "whynan/lineage/op_call.h"

namespace whynan {

// Copies of operands that outlive their tensors. They count as being on a device, and point to no data.
class PendingOperands {
 public:
  PendingOperands() = default;
  PendingOperands(const PendingOperands&) = delete;
  PendingOperands& operator=(const PendingOperands&) = delete;

  // Once. `storages` has one for each operand; null for a scalar.
  void assign(std::span<const Operand> live, std::vector<std::shared_ptr<Storage>> storages);

  [[nodiscard]] std::span<Operand> all() { return operands_; }
  Operand& operator[](size_t index) { return operands_[index]; }

 private:
  std::vector<Operand> operands_;
  std::vector<std::shared_ptr<Storage>> storages_;
  std::vector<int64_t> dimensions_;
  std::forward_list<double> scalars_;
};

// An op on a device, until its results are in and lineage has followed it.
struct PendingDeviceOp {
  PendingOperands inputs;
  PendingOperands outputs;
  std::vector<ValueId> ids;  // of the inputs that are tensors, and then of the outputs
  std::vector<Witness> witnesses;
  std::optional<Exchange> exchange;
  std::forward_list<Landmarks> landmarks;
  bool has_event = true;         // unless a filter leaves it out
  bool saw_device_fail = false;  // its probe was the first that never came back

  // `operands` are those that the probe read, in its order.
  void take(const device::Result& result, std::span<Operand* const> operands, int witnessed);
};

}  // namespace whynan
