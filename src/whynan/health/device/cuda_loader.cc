#include <dlfcn.h>

#include "whynan/base/error.h"
#include "whynan/health/device/backend.h"

namespace whynan::device {
namespace {

Backend* load() {
  void* module = dlopen("libwhynan_cuda.so", RTLD_NOW | RTLD_LOCAL);
  void* make = module != nullptr ? dlsym(module, "whynan_make_cuda_backend") : nullptr;
  if (make == nullptr) throw Error("whynan was built without CUDA; put nvcc on PATH and install it again");
  try {
    return reinterpret_cast<Backend* (*)()>(make)();
  } catch (const std::runtime_error& error) {
    throw Error(std::string(error.what()) +
                "; update the driver, or install whynan again with an nvcc that suits it");
  }
}

}  // namespace

Backend& cuda_backend() {
  static Backend* const backend = load();  // never destroyed: CUDA shuts down in an order of its own
  return *backend;
}

}  // namespace whynan::device
