#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "whynan/tensor/dtype.h"

namespace whynan {

using Shape = std::vector<int64_t>;

enum class Device : uint8_t { kCpu, kCuda };

// Owns nothing: the data, the shape and the strides all outlive it.
struct TensorView {
  const void* data = nullptr;  // the element at index 0
  DType dtype = DType::kUnknown;
  std::span<const int64_t> shape;    // empty for rank 0
  std::span<const int64_t> strides;  // in bytes, of any sign; empty for dense row-major data
  Device device = Device::kCpu;
  int device_index = 0;  // which GPU
};

inline int64_t element_count(std::span<const int64_t> shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) count *= extent;
  return count;
}

}  // namespace whynan
