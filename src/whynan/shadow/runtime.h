#pragma once

#include <memory>
#include <span>

#include "whynan/tensor/tensor_view.h"

// All that an adapter implements for the shadow: a tensor that never changes, and an op to run again.
namespace whynan::shadow {

// The elements of a tensor, side by side on the host.
struct HostValues {
  const void* data = nullptr;  // null if they could not be read
  DType dtype = DType::kUnknown;
  std::shared_ptr<const void> owner;
};

class Tensor {
 public:
  virtual ~Tensor() = default;
  [[nodiscard]] virtual HostValues read() const = 0;
  // Whether the program still uses its memory, which then costs nothing to hold.
  [[nodiscard]] virtual bool is_shared() const = 0;
};
using TensorPtr = std::shared_ptr<const Tensor>;

struct Precision {
  enum Type : uint8_t {
    kOwn,    // the types that the program ran the op in
    kWider,  // float32 for an op in 16 bits, and float64 for one in more
    kFloat64,
  };
  Type type = kOwn;
  bool rounds_results = false;  // to their own types
  // If known, the op's floats are rounded to this on their way in and out.
  DType as = DType::kUnknown;

  // For float8, which is used only for an op's inputs, each scaled so that its largest value is this. Else 0.
  [[nodiscard]] double scaled_peak() const { return info(as).size == 1 ? info(as).largest : 0; }
};

class Operation {
 public:
  virtual ~Operation() = default;
  // Floats may come in any type, and are converted. It must have no effect but on `outputs`. False on
  // failure.
  virtual bool run(std::span<const TensorPtr> inputs, const Precision& precision,
                   std::span<TensorPtr> outputs) = 0;
};

// A float of 16 bits. A narrower one is quantised on purpose, and is never followed.
inline bool is_coarse(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBFloat16; }
inline bool is_followed(DType dtype) {
  return is_coarse(dtype) || dtype == DType::kFloat32 || dtype == DType::kFloat64;
}
inline DType wider_than(DType dtype) {
  return is_coarse(dtype) ? DType::kFloat32 : dtype == DType::kFloat32 ? DType::kFloat64 : dtype;
}

}  // namespace whynan::shadow
