#pragma once

#include <deque>
#include <functional>

#include "whynan/record/device/backlog.h"
#include "whynan/record/sentinel/sentinel_api.h"

namespace whynan {

// Checks tensors on GPUs with no wait, so that one wait later serves them all. Up to 32 tensors share a
// launch, and none of the program's memory is used. A failure is a std::runtime_error. Not thread-safe.
class DeviceChecks {
 public:
  // The operand has only its storage, its type and its health.
  using Use = std::function<void(WhynanLook, const Operand&)>;

  DeviceChecks(device::Backend& backend, StreamOf stream_of, Use use);

  // Each goes to its device's current stream, after which the tensor may be freed.
  void start(std::span<const Operand> tensors, const WhynanLook* looks);
  void finish();

 private:
  struct Started {
    WhynanLook look;
    Storage* storage;
    DType dtype;
    int64_t elements;
  };

  void finish_oldest();

  device::Backend& backend_;
  StreamOf stream_of_;
  Use use_;
  device::Prober prober_;
  std::deque<std::vector<Started>> probes_;
};

}  // namespace whynan
