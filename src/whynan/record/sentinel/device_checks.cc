#include "whynan/record/sentinel/device_checks.h"

#include "whynan/base/error.h"

namespace whynan {
namespace {

// A device that is so many probes behind has work to do while the host waits for the oldest.
constexpr size_t kProbesUnderWay = 256;

}  // namespace

DeviceChecks::DeviceChecks(device::Backend& backend, StreamOf stream_of, Use use)
    : backend_(backend), stream_of_(stream_of), use_(std::move(use)), prober_(backend, kProbesUnderWay) {
  if (stream_of == nullptr) throw Error("this build of the framework does not tell its streams");
}

void DeviceChecks::start(std::span<const Operand> tensors, const WhynanLook* looks) {
  std::vector<device::Subject> subjects;
  for (size_t first = 0; first < tensors.size();) {
    const int device = tensors[first].view.device_index;
    const device::Stream stream = current_stream(stream_of_, device);
    // The result would not come until the graph runs.
    if (backend_.is_capturing(stream)) throw Error("a CUDA graph is being captured");
    subjects.clear();
    for (const Operand& tensor : tensors.subspan(first)) {
      if (tensor.view.device_index != device || subjects.size() == device::kMaxSubjects) break;
      subjects.push_back({tensor.view, device::Depth::kCheck});
    }
    if (prober_.is_full()) finish_oldest();
    const size_t end = first + prober_.add(stream, {subjects});
    for (std::vector<Started>& probe = probes_.emplace_back(); first < end; ++first) {
      const Operand& tensor = tensors[first];
      probe.push_back({looks[first], tensor.storage, tensor.view.dtype, tensor.elements()});
    }
  }
  prober_.flush();
}

void DeviceChecks::finish_oldest() {
  const device::Result* result = prober_.failure().empty() ? prober_.wait() : nullptr;
  if (result == nullptr) throw Error(prober_.failure());
  const device::Reading* reading = result->readings;
  for (const Started& started : probes_.front()) {
    Operand tensor;
    tensor.storage = started.storage;
    tensor.view = {nullptr, started.dtype, {&started.elements, 1}};
    tensor.health = device::health_of(*reading++, tensor.view);
    use_(started.look, tensor);
  }
  probes_.pop_front();
  prober_.pop();
}

void DeviceChecks::finish() {
  while (!probes_.empty()) finish_oldest();
}

}  // namespace whynan
