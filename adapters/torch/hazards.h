#pragma once

#include "arguments.h"

// What the tape needs to know of one call.
namespace whynan::torch_adapter {

template <class Wanted>
c10::SmallVector<at::Tensor, 4> inputs_of(const Arguments& arguments, const Wanted& wanted) {
  c10::SmallVector<at::Tensor, 4> inputs;
  for (size_t index = 0; index < arguments.values.size(); ++index) {
    if (!wanted(arguments.role(index))) continue;
    for_each_tensor(arguments.values[index],
                    [&](const at::Tensor& input, uint32_t) { inputs.push_back(input); });
  }
  return inputs;
}

inline bool is_read(Role role) { return role == kRead; }
inline bool is_read_or_written(Role role) { return role == kRead || role == kWritten; }

// The GPU that an op runs on, unless it copies from or to the host.
std::optional<c10::Device> gpu_of(const Arguments& arguments);

// The inputs in which a non-finite value could do harm that no result would show.
c10::SmallVector<at::Tensor, 4> hazards_of(const Arguments& arguments);
// For a norm that has run on a GPU: its divisor, which is infinite where the variance overflowed.
c10::SmallVector<at::Tensor, 1> hazards_among(Results results, const OpPlan& plan);

}  // namespace whynan::torch_adapter
