#include "whynan/health/device/prober.h"

#include <atomic>
#include <chrono>
#include <stdexcept>
#include <thread>

namespace whynan::device {
namespace {

// The device is often idle from the result until the host goes on, so a sleep would add to each step.
constexpr auto kSpin = std::chrono::milliseconds(200);
constexpr auto kSleep = std::chrono::microseconds(200);

}  // namespace

size_t Prober::add(Stream stream, const Request& request) {
  if (ring_ == nullptr)
    ring_ = static_cast<Result*>(backend_.allocate_results(devices_.size() * sizeof(Result), stream.device));
  if (stream != stream_) flush();
  stream_ = stream;
  const size_t place = next_ % devices_.size();
  const int blocks = backend_.blocks(stream.device);
  size_t taken = add_probe(job_, request, blocks, ring_[place]);
  if (taken == 0) {
    flush();
    taken = add_probe(job_, request, blocks, ring_[place]);
  }
  if (taken == 0) throw std::invalid_argument("the tensor has too many dimensions with strides of their own");
  devices_[place] = stream.device;
  ++next_;
  return taken;
}

void Prober::add(Stream stream, const TensorView& tensor, const VectorRecipe& recipe, void* vector) {
  flush();
  const Shape nothing = {0};
  const Subject subject{
      recipe.dearest() == VectorRecipe::kConstant ? TensorView{nullptr, tensor.dtype, nothing} : tensor,
      recipe.dearest() >= VectorRecipe::kNanCount ? Depth::kSummary : Depth::kCheck};
  add(stream, {{&subject, 1}});
  job_.recipe = recipe;
  job_.vector = vector;
  flush();
}

void Prober::flush() {
  if (job_.probe_count == 0) return;
  try {
    // After a failure, an abandoned kernel may yet write to any place in the ring.
    if (failure_.empty()) backend_.launch(job_, stream_);
  } catch (const std::runtime_error& error) {
    failure_ = std::string("a kernel did not start (") + error.what() + ")";
    ask_after(stream_.device);
  }
  clear(job_);
}

void Prober::ask_after(int device) {
  is_device_lost_ = !backend_.is_working(device);
  if (is_device_lost_) failure_ = "the GPU failed";
}

const Result* Prober::peek() const {
  Result& result = ring_[oldest_ % devices_.size()];
  return std::atomic_ref(result.ready).load(std::memory_order_acquire) != 0 ? &result : nullptr;
}

const Result* Prober::wait(std::chrono::seconds patience) {
  flush();
  const auto start = std::chrono::steady_clock::now();
  while (peek() == nullptr && failure_.empty()) {
    const auto waited = std::chrono::steady_clock::now() - start;
    ask_after(devices_[oldest_ % devices_.size()]);
    if (waited > patience) break;
    if (waited > kSpin) std::this_thread::sleep_for(kSleep);
  }
  return peek();
}

}  // namespace whynan::device
