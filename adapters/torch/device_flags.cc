#include "device_flags.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <pthread.h>

#include <span>

#include "layouts.h"
#include "sink_scan.h"
#include "tensors.h"

namespace whynan::torch_adapter {
namespace {

// What is held cannot be used again by the program.
constexpr size_t kMaxHeldBytes = size_t{8} << 20U;
constexpr size_t kMaxHeldTensors = 96;

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

}  // namespace

// Holds the mutex, and frees the launched tensors after releasing it, since freeing one may need the GIL.
class DeviceFlags::Lock {
 public:
  explicit Lock(DeviceFlags& flags) : flags_(flags), lock_(flags.mutex_) {}
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  ~Lock() { freed_.swap(flags_.launched_); }

 private:
  DeviceFlags& flags_;
  std::vector<at::Tensor> freed_;
  std::lock_guard<std::mutex> lock_;
};

DeviceFlags& DeviceFlags::instance() {
  // Never destroyed: other threads may run ops while the process exits. A fork cannot use its parent's GPU.
  static DeviceFlags* flags = [] {
    pthread_atfork(nullptr, nullptr, [] { flags = new DeviceFlags; });
    return new DeviceFlags;
  }();
  return *flags;
}

void DeviceFlags::switch_to(c10::Stream stream) {
  if (!streams_.empty() && streams_.back() == stream) return;
  const bool was_holding = !held_.empty();
  launch_held();
  // The program may have told the new stream to wait for the old one already.
  if (was_holding && streams_.back().device() == stream.device()) {
    streams_.back().synchronize();
    has_side_streams_ = true;
  }
  std::erase(streams_, stream);
  streams_.push_back(stream);
}

void DeviceFlags::launch_held() {
  if (held_.empty()) return;
  const size_t count = held_.size();
  std::ranges::move(std::exchange(held_, {}), std::back_inserter(launched_));
  const auto tensors = std::span(launched_).last(count);
  std::vector<WhynanLook> looks = std::exchange(looks_, {});
  held_bytes_ = 0;
  std::vector<WhynanOperand> operands;
  {
    const std::lock_guard lock(storage_mutex());
    for (size_t index = 0; index < tensors.size(); ++index) {
      looks[operands.size()] = looks[index];
      if (!describe(tensors[index], false, operands.emplace_back())) operands.pop_back();
    }
  }
  if (operands.size() < tensors.size())
    api->unwatched("tensors on a GPU whose memory was freed before they were checked; run with --level full",
                   true);
  const c10::StreamGuard on_their_stream(streams_.back());
  if (checks_ == nullptr) checks_ = api->sentinel()->new_checks();
  has_started_ = checks_ != nullptr;
  if (has_started_) api->sentinel()->start_checks(checks_, operands.data(), looks.data(), operands.size());
}

void DeviceFlags::hold(WhynanLook look, c10::ArrayRef<at::Tensor> tensors) {
  for (const at::Tensor& given : tensors) {
    if (!given.defined() || !given.is_cuda()) continue;
    const at::Tensor tensor = is_plain(given) ? given : stored_values(given);
    if (!has_floats(tensor) || dtype_of(tensor) == 0 || !has_memory(*tensor.unsafeGetTensorImpl())) continue;
    switch_to(current_stream(tensor.device()));
    // A tensor of our own keeps its layout, and holds no graph.
    held_.push_back(tensor_on(tensor.storage(), tensor.scalar_type(), tensor.sizes(), tensor.strides(),
                              tensor.storage_offset()));
    looks_.push_back(look);
    held_bytes_ += tensor.storage().nbytes();
  }
}

void DeviceFlags::add(WhynanLook look, c10::ArrayRef<at::Tensor> tensors) {
  if (tensors.empty()) return;
  const Lock lock(*this);
  hold(look, tensors);
  if (has_side_streams_ || held_bytes_ > kMaxHeldBytes || held_.size() >= kMaxHeldTensors) launch_held();
}

void DeviceFlags::launch() {
  const Lock lock(*this);
  launch_held();
}

void DeviceFlags::note_stream(c10::Device device) {
  const Lock lock(*this);
  switch_to(current_stream(device));
}

void DeviceFlags::before_write(const at::Tensor& tensor) {
  const Lock lock(*this);
  if (std::ranges::any_of(held_, [&](const at::Tensor& held) { return held.is_alias_of(tensor); }))
    launch_held();
}

void DeviceFlags::wait_for_other_streams() {
  const Lock lock(*this);
  for (const c10::Stream& stream : streams_) {
    if (stream == current_stream(stream.device())) continue;
    launch_held();
    stream.synchronize();
  }
}

Looks DeviceFlags::read(Looks wanted, WhynanLook look, c10::ArrayRef<at::Tensor> tensors,
                        c10::ArrayRef<at::Tensor> results) {
  wait_for_other_streams();
  const Lock lock(*this);
  hold(kWhynanInResult, results);
  hold(look, tensors);
  launch_held();
  streams_.clear();
  if (std::exchange(has_started_, false)) set_ |= api->sentinel()->finish_checks(checks_);
  return std::exchange(set_, set_ & ~wanted) & wanted;
}

void DeviceFlags::clear() {
  const Lock lock(*this);
  launched_.swap(held_);
  looks_.clear();
  held_bytes_ = 0;
  set_ = 0;
  // Unfinished checks are abandoned, since the GPU may have failed.
  if (std::exchange(has_started_, false)) checks_ = nullptr;
}

}  // namespace whynan::torch_adapter
