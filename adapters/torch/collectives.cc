#include "collectives.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "tensors.h"
#include "watched_call.h"

namespace whynan::torch_adapter {
namespace {

std::string name_of(const c10d::ProcessGroup& group) try {
  return group.getGroupName();
} catch (const c10::Error&) {
  return "";  // a group that is written in Python has none
}

}  // namespace

void announce_collective(const Arguments& arguments) {
  std::vector<WhynanOperand> inputs;
  std::vector<WhynanOperand> outputs;
  std::string name;
  WhynanPeers peers{.peer = -1};
  for (size_t index = 0; index < arguments.values.size(); ++index) {
    const c10::IValue& value = arguments.values[index];
    const Role role = arguments.role(index);
    if (role == kGroup) {
      const auto group = value.toCustomClass<c10d::ProcessGroup>();
      name = name_of(*group);
      peers.rank = group->getRank();
    } else if (role == kPeer || role == kTag) {
      (role == kPeer ? peers.peer : peers.tag) = value.toInt();
    } else if (role == kRead || role == kWritten || role == kOut) {
      const std::lock_guard lock(storage_mutex());
      for_each_tensor(value, [&](const at::Tensor& tensor, uint32_t) {
        WhynanOperand operand;
        if (!describe(tensor, false, operand) || operand.storage == nullptr) return;
        pin(tensor);
        if (role != kOut) inputs.push_back(operand);
        if (role != kRead) outputs.push_back(operand);
      });
    }
  }
  peers.group = name.c_str();
  const WhynanCall call{.op = arguments.plan.op,
                        .stack = current_stack(),
                        .inputs = inputs.data(),
                        .input_count = inputs.size(),
                        .outputs = outputs.data(),
                        .output_count = outputs.size(),
                        .running_node = running_node()};
  api->exchange(&call, &peers);
}

}  // namespace whynan::torch_adapter
