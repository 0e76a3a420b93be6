#pragma once

#include <vector>

#include "bindings.h"
#include "whynan/record/c_api.h"
#include "whynan/tensor/tensor_view.h"

namespace whynan::python {

// A WhynanOperand that owns its shape and strides.
struct OwnedOperand {
  WhynanOperand raw{};
  Shape shape;
  Shape strides;
};

inline std::vector<WhynanOperand> raw_operands(const std::vector<OwnedOperand*>& owned) {
  std::vector<WhynanOperand> raw;
  for (const OwnedOperand* operand : owned) {
    raw.push_back(operand->raw);
    raw.back().shape = operand->shape.data();
    raw.back().strides = operand->strides.empty() ? nullptr : operand->strides.data();
  }
  return raw;
}

}  // namespace whynan::python
