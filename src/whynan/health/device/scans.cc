#include "whynan/health/device/scans.h"

#include <mutex>

#include "whynan/base/error.h"

namespace whynan::device {
namespace {

constexpr size_t kRingSize = 1024;

template <class Work>
void with_prober(const Stream& stream, Work work) {
  static std::mutex mutex;
  static Prober* prober = nullptr;  // never destroyed, since a kernel may still write to it
  const std::lock_guard lock(mutex);
  if (cuda_backend().is_capturing(stream)) throw Error("whynan cannot scan while a CUDA graph is captured");
  if (prober == nullptr || !prober->failure().empty()) prober = new Prober(cuda_backend(), kRingSize);
  // Nobody reads what `to_python_later` leaves in the ring.
  while (!prober->is_empty() && (prober->is_full() ? prober->wait() : prober->peek()) != nullptr)
    prober->pop();
  if (prober->failure().empty()) work(*prober);
  if (!prober->failure().empty()) throw Error("the tensor was not read, since " + prober->failure());
}

}  // namespace

Health scan_now(const TensorView& tensor, Depth depth, void* stream_handle) {
  const Stream stream{tensor.device_index, stream_handle};
  Health health;
  with_prober(stream, [&](Prober& prober) {
    const Subject subject{tensor, depth};
    prober.add(stream, {{&subject, 1}});
    for (const Result* result = nullptr; !prober.is_empty() && (result = prober.wait()) != nullptr;) {
      prober.pop();
      if (prober.is_empty()) health = health_of(result->readings[0], tensor);
    }
  });
  return health;
}

void to_python_later(const TensorView& tensor, const VectorRecipe& recipe, void* vector,
                     void* stream_handle) {
  const Stream stream{tensor.device_index, stream_handle};
  with_prober(stream, [&](Prober& prober) { prober.add(stream, tensor, recipe, vector); });
}

}  // namespace whynan::device
