#pragma once

#include "whynan/tensor/tensor_view.h"

// Element by element, in row-major order.
namespace whynan {

using ShapeView = std::span<const int64_t>;

bool broadcasts_to(ShapeView from, ShapeView to);

// Whether its elements lie side by side, in this order.
bool is_dense(const TensorView& view);

// The byte strides of `view` when it is broadcast to `shape`.
Shape strides_for(const TensorView& view, ShapeView shape);

// The offsets from `view.data` of its lowest byte, and past its highest. Both are 0 if it is empty.
struct ByteRange {
  int64_t low = 0;
  int64_t high = 0;
};
ByteRange byte_range(const TensorView& view);

// Calls visit(position, byte offset from view.data) for each element, until it returns false.
template <class Visit>
void walk(const TensorView& view, ShapeView shape, Visit visit) {
  const Shape strides = strides_for(view, shape);
  const int64_t count = element_count(shape);
  const int64_t run = shape.empty() ? 1 : shape.back();
  const int64_t step = shape.empty() ? 0 : strides.back();
  Shape index(shape.size());
  for (int64_t position = 0, start = 0; position < count;) {
    for (int64_t i = 0; i < run; ++i) {
      if (!visit(static_cast<size_t>(position++), start + i * step)) return;
    }
    for (size_t axis = shape.size(); axis-- > 1;) {
      start += strides[axis - 1];
      if (++index[axis - 1] < shape[axis - 1]) break;
      start -= strides[axis - 1] * shape[axis - 1];
      index[axis - 1] = 0;
    }
  }
}

inline double load_at(const TensorView& view, int64_t offset) {
  return load_element(view.dtype, static_cast<const char*>(view.data) + offset);
}

}  // namespace whynan
