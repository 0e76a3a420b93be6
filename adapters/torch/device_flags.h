#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <mutex>
#include <vector>

#include "whynan/record/sentinel/sentinel_api.h"

namespace whynan::torch_adapter {

// A set of WhynanLook.
using Looks = uint32_t;
constexpr Looks only(WhynanLook look) { return Looks{1} << look; }

// Checks tensors on a GPU with no wait. Each that is bad sets the flag of its look, and the flags are read
// together. Small tensors are held until several can share a launch. Thread-safe.
class DeviceFlags {
 public:
  static DeviceFlags& instance();

  // Any other than a floating-point tensor on a GPU is passed over.
  void add(WhynanLook look, c10::ArrayRef<at::Tensor> tensors);
  // Checks those that are held.
  void launch();
  // An op on this device is about to run on the current stream.
  void note_stream(c10::Device device);
  // An op is about to write the tensor.
  void before_write(const at::Tensor& tensor);
  // Waits for each stream that was noted, adds the tensors and a tape's results, and waits for all flags.
  // Returns and clears those of `wanted` that are set. No other thread's read can come in between.
  Looks read(Looks wanted, WhynanLook look = kWhynanAnyNonFinite, c10::ArrayRef<at::Tensor> tensors = {},
             c10::ArrayRef<at::Tensor> results = {});
  void clear();

 private:
  class Lock;

  void wait_for_other_streams();
  void switch_to(c10::Stream stream);
  void hold(WhynanLook look, c10::ArrayRef<at::Tensor> tensors);
  void launch_held();

  std::mutex mutex_;
  std::vector<c10::Stream> streams_;  // the last is that of `held_`
  std::vector<at::Tensor> held_;
  std::vector<WhynanLook> looks_;     // of those
  std::vector<at::Tensor> launched_;  // until the lock is released
  size_t held_bytes_ = 0;
  bool has_side_streams_ = false;  // then nothing is held, as another stream might write it first
  void* checks_ = nullptr;         // from WhynanSentinelApi::new_checks
  bool has_started_ = false;       // any since the last read
  Looks set_ = 0;
};

}  // namespace whynan::torch_adapter
