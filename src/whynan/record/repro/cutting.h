#pragma once

#include <optional>
#include <string_view>

#include "whynan/ops/op_rule.h"
#include "whynan/record/repro/tensor_copy.h"

// Cuts an op's inputs down to those that one part of its output needs.
namespace whynan {

struct CutInput {
  TensorView view;
  std::vector<int> axes;  // for each of its own, the output's axis that it runs along; -1 if all is needed
};

// A box in the output.
struct Window {
  Shape start;
  Shape shape;
};

// `dim` is the axis that the op works along, if it has one. An op that is not known keeps its inputs whole.
std::vector<CutInput> tie_to_output(std::span<const TensorView> inputs, const Shape& output,
                                    std::string_view op, OpTraits traits, std::optional<int64_t> dim);

// The whole output, halved around `index` until its inputs fit in `most_bytes` or no cut helps.
Window window_around(std::span<const CutInput> inputs, const Shape& output, const Shape& index,
                     int64_t most_bytes);

int64_t bytes_within(std::span<const CutInput> inputs, const Window& window);
Shape shape_within(const CutInput& input, const Window& window);
TensorCopy copy_within(const CutInput& input, const Window& window);

}  // namespace whynan
