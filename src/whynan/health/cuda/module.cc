// The CUDA module. It has a runtime of its own, linked in, which shares each device's primary context with
// the program's.

#include <dlfcn.h>

#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "whynan/health/cuda/kernels.h"
#include "whynan/health/device/backend.h"

namespace whynan::device {
namespace {

void expect(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

// Leaves the thread as the program had it. Going back by cudaSetDevice would make a context on a device that
// the program may never use.
class DeviceScope {
 public:
  explicit DeviceScope(int device) {
    driver().get(&previous_);
    expect(cudaSetDevice(device));
    // Or a call of ours would spoil a graph that another stream is capturing.
    cudaThreadExchangeStreamCaptureMode(&mode_);
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() {
    cudaThreadExchangeStreamCaptureMode(&mode_);
    driver().set(previous_);
  }

 private:
  struct Contexts {
    int (*get)(void**);
    int (*set)(void*);
  };
  // The runtime has found the driver by now.
  static const Contexts& driver() {
    static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
    static const Contexts contexts{reinterpret_cast<int (*)(void**)>(dlsym(library, "cuCtxGetCurrent")),
                                   reinterpret_cast<int (*)(void*)>(dlsym(library, "cuCtxSetCurrent"))};
    return contexts;
  }

  void* previous_ = nullptr;
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

class CudaBackend final : public Backend {
 public:
  CudaBackend() {
    int count = 0;
    expect(cudaGetDeviceCount(&count));
    devices_.resize(count);
    for (int device = 0; device < count; ++device) {
      expect(cudaDeviceGetAttribute(&devices_[device].blocks, cudaDevAttrMultiProcessorCount, device));
      devices_[device].blocks *= kBlocksPerMultiprocessor;
    }
  }

  void* allocate_results(size_t bytes, int device) override {
    const DeviceScope scope(device);
    void* memory = nullptr;
    expect(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped | cudaHostAllocPortable));
    return memory;
  }

  int blocks(int device) override { return devices_.at(device).blocks; }

  bool is_capturing(Stream stream) override {
    if (stream.handle == nullptr) return false;  // the default stream cannot be
    const DeviceScope scope(stream.device);
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    cudaStreamIsCapturing(static_cast<cudaStream_t>(stream.handle), &status);
    return status != cudaStreamCaptureStatusNone;
  }

  void launch(const Job& job, Stream stream) override {
    // A job's two kernels share the workspace, so no other may come between them.
    const std::lock_guard lock(mutex_);
    const DeviceScope scope(stream.device);
    auto* const handle = static_cast<cudaStream_t>(stream.handle);
    PerDevice& device = devices_.at(stream.device);
    // By id: a handle is used again once its stream is destroyed, and one handle means a stream to each
    // thread.
    unsigned long long id = 0;
    expect(cudaStreamGetId(handle, &id));
    void*& space = device.workspaces[id];
    if (space == nullptr) {
      if (device.idle == nullptr) expect(cudaStreamCreateWithFlags(&device.idle, cudaStreamNonBlocking));
      expect(cudaMalloc(&space, sizeof(Workspace)));
      expect(cudaMemsetAsync(space, 0, sizeof(Workspace), handle));
    }
    expect(launch_kernels(job, static_cast<Workspace*>(space), device.blocks, handle));
  }

  // Asks a stream of our own, since the program's may be capturing, or gone.
  bool is_working(int device) override try {
    const std::lock_guard lock(mutex_);
    const DeviceScope scope(device);
    return cudaStreamQuery(devices_.at(device).idle) == cudaSuccess;
  } catch (const std::runtime_error&) {
    return false;
  }

 private:
  struct PerDevice {
    int blocks = 0;
    cudaStream_t idle = nullptr;
    std::map<unsigned long long, void*> workspaces;
  };

  std::mutex mutex_;
  std::vector<PerDevice> devices_;
};

}  // namespace
}  // namespace whynan::device

extern "C" [[gnu::visibility("default")]] whynan::device::Backend* whynan_make_cuda_backend() {
  return new whynan::device::CudaBackend;
}
