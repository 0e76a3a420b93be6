#pragma once

#include "whynan/formats/tensorflow/tensor.h"

namespace whynan::inspect {

// A part of a tensor of numbers or strings, which it borrows.
struct Slice {
  struct Axis {
    int64_t start = 0;
    int64_t step = 1;
    bool is_kept = true;  // false where a single index took it away
  };

  const char* data = nullptr;  // for strings, it points at a std::string
  DType dtype = DType::kUnknown;
  Shape shape;
  Shape strides;
  std::vector<Axis> axes;  // of the whole tensor

  [[nodiscard]] TensorView view() const { return {data, dtype, shape, strides}; }
  [[nodiscard]] Shape index_in_whole(const Shape& index) const;
};

// `text` is what NumPy takes between brackets: indices, start:stop:step and "...". Throws Error.
Slice slice_of(const tf::Tensor& tensor, std::string_view text);

}  // namespace whynan::inspect
