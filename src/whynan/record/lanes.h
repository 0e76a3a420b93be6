#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "whynan/record/c_api.h"

namespace whynan {

inline bool touches_device(const WhynanCall& call) {
  return std::ranges::any_of(std::span(call.inputs, call.input_count), &WhynanOperand::device) ||
         std::ranges::any_of(std::span(call.outputs, call.output_count), &WhynanOperand::device);
}

// Calls visit(call, index) for each of the plain ops that a call on lists of tensors stands for.
template <class Visit>
void for_each_lane(const WhynanCall& call, const Visit& visit) {
  const std::span inputs(call.inputs, call.input_count);
  const std::span outputs(call.outputs, call.output_count);
  size_t count = 0;
  for (const std::span operands : {inputs, outputs}) {
    for (const WhynanOperand& operand : operands) count = std::max<size_t>(count, operand.lane);
  }
  if (count == 0) return visit(call, 0);

  std::vector<std::vector<WhynanOperand>> lane_inputs(count);
  std::vector<std::vector<WhynanOperand>> lane_outputs(count);
  for (const WhynanOperand& input : inputs) {
    // A tensor that all of them write, such as a flag, goes with the last.
    const bool is_shared = input.lane == 0 && (input.flags & kWhynanWritten) == 0;
    const size_t last = input.lane != 0 ? input.lane - 1 : count - 1;
    for (size_t lane = is_shared ? 0 : last; lane <= last; ++lane) lane_inputs[lane].push_back(input);
  }
  for (const WhynanOperand& output : outputs)
    lane_outputs[(output.lane != 0 ? output.lane : count) - 1].push_back(output);
  for (size_t lane = 0; lane < count; ++lane) {
    WhynanCall one = call;
    if (call.choose_lane != nullptr) {
      call.choose_lane(call.context, lane);
    } else {
      one.rerun = nullptr;
      one.to_python = nullptr;
    }
    one.inputs = lane_inputs[lane].data();
    one.input_count = lane_inputs[lane].size();
    one.outputs = lane_outputs[lane].data();
    one.output_count = lane_outputs[lane].size();
    visit(one, lane);
  }
}

}  // namespace whynan
