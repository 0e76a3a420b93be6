#include "whynan/record/repro/cutting.h"

#include <algorithm>

#include "whynan/tensor/walk.h"

namespace whynan {
namespace {

// As broadcasting aligns them, but for the last `kept_whole`.
std::vector<int> aligned_axes(ShapeView input, ShapeView output, size_t kept_whole) {
  std::vector<int> axes(input.size(), -1);
  for (size_t back = kept_whole + 1; back <= std::min(input.size(), output.size()); ++back) {
    if (input[input.size() - back] == output[output.size() - back])
      axes[input.size() - back] = static_cast<int>(output.size() - back);
  }
  return axes;
}

}  // namespace

std::vector<CutInput> tie_to_output(std::span<const TensorView> inputs, const Shape& output,
                                    std::string_view op, OpTraits traits, std::optional<int64_t> dim) {
  const auto rank = static_cast<int>(output.size());
  const bool is_product = op == "mm" || op == "addmm" || op == "bmm" || op == "baddbmm";
  const bool is_softmax = op == "softmax" || op == "log_softmax" || op.ends_with("softmax_backward_data");
  std::vector<CutInput> tied;
  for (const TensorView& view : inputs) {
    const size_t following = inputs.size() - tied.size() - 1;
    std::vector<int> axes(view.shape.size(), -1);
    if (traits.is(op_flag::kElementwise)) {
      axes = aligned_axes(view.shape, output, 0);
    } else if (is_product) {
      // The factors come last, and each keeps the axis that is summed over.
      axes = aligned_axes(view.shape, output, 0);
      if (following < 2 && axes.size() >= 2) axes[axes.size() - 2 + following] = -1;
    } else if (is_softmax && dim && rank > 0) {
      axes = aligned_axes(view.shape, output, 0);
      std::replace(axes.begin(), axes.end(), static_cast<int>((*dim + rank) % rank), -1);
    } else if (op == "scaled_dot_product_attention" && rank == 4) {
      // Heads may be shared, so only the batch is cut.
      axes = aligned_axes(view.shape, output, 3);
    } else if ((op == "convolution" || op == "layer_norm") && tied.empty() && rank > 1 &&
               std::ssize(view.shape) == rank && view.shape[0] == output[0]) {
      axes[0] = 0;
    }
    tied.push_back({view, std::move(axes)});
  }
  return tied;
}

Shape shape_within(const CutInput& input, const Window& window) {
  Shape shape(input.view.shape.begin(), input.view.shape.end());
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (input.axes[axis] >= 0) shape[axis] = window.shape[input.axes[axis]];
  }
  return shape;
}

int64_t bytes_within(std::span<const CutInput> inputs, const Window& window) {
  int64_t bytes = 0;
  for (const CutInput& input : inputs)
    bytes += element_count(shape_within(input, window)) * info(input.view.dtype).size;
  return bytes;
}

Window window_around(std::span<const CutInput> inputs, const Shape& output, const Shape& index,
                     int64_t most_bytes) {
  Window window{Shape(output.size()), output};
  for (int64_t bytes = bytes_within(inputs, window); bytes > most_bytes;) {
    // The first axis that saves a fair share, so that rows stay whole; or else the one that saves most.
    Window best = window;
    int64_t least = bytes;
    for (size_t axis = 0; axis < output.size() && least > bytes / 4 * 3; ++axis) {
      Window half = window;
      half.shape[axis] = (window.shape[axis] + 1) / 2;
      if (index[axis] >= window.start[axis] + half.shape[axis])
        half.start[axis] += window.shape[axis] - half.shape[axis];
      if (const int64_t left = bytes_within(inputs, half); left < least) {
        least = left;
        best = std::move(half);
      }
    }
    if (least == bytes) break;
    bytes = least;
    window = std::move(best);
  }
  return window;
}

TensorCopy copy_within(const CutInput& input, const Window& window) {
  const Shape shape = shape_within(input, window);
  const Shape strides = strides_for(input.view, input.view.shape);
  const auto* data = static_cast<const char*>(input.view.data);
  for (size_t axis = 0; axis < shape.size() && data != nullptr; ++axis) {
    if (input.axes[axis] >= 0) data += strides[axis] * window.start[input.axes[axis]];
  }
  TensorCopy tensor_copy;
  tensor_copy.copy({data, input.view.dtype, shape, strides});
  return tensor_copy;
}

}  // namespace whynan
