#include "whynan/tensor/walk.h"

#include <algorithm>

namespace whynan {

bool broadcasts_to(ShapeView from, ShapeView to) {
  return from.size() <= to.size() && std::equal(from.rbegin(), from.rend(), to.rbegin(),
                                                [](int64_t a, int64_t b) { return a == b || a == 1; });
}

bool is_dense(const TensorView& view) {
  int64_t stride = info(view.dtype).size;
  for (size_t axis = view.strides.size(); axis-- > 0; stride *= view.shape[axis]) {
    if (view.shape[axis] != 1 && view.strides[axis] != stride) return false;
  }
  return true;
}

Shape strides_for(const TensorView& view, ShapeView shape) {
  Shape strides(shape.size());
  const size_t added = shape.size() - view.shape.size();
  int64_t dense = info(view.dtype).size;
  for (size_t axis = view.shape.size(); axis-- > 0;) {
    if (view.shape[axis] != 1) strides[added + axis] = view.strides.empty() ? dense : view.strides[axis];
    dense *= view.shape[axis];
  }
  return strides;
}

ByteRange byte_range(const TensorView& view) {
  if (element_count(view.shape) == 0) return {};
  const Shape strides = strides_for(view, view.shape);
  ByteRange range{0, info(view.dtype).size};
  for (size_t axis = 0; axis < strides.size(); ++axis)
    (strides[axis] < 0 ? range.low : range.high) += strides[axis] * (view.shape[axis] - 1);
  return range;
}

}  // namespace whynan
