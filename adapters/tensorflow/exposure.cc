#include "exposure.h"

#include "devices.h"
#include "whynan/formats/tensorflow/tensor.h"
#include "whynan/formats/tf_graph/attributes.h"
#include "whynan/tensor/walk.h"

namespace whynan::tf_adapter {

using graph::Input;
using graph::Node;
using graph::Type;

namespace {

std::optional<double> number_in(const Node& constant) try {
  tf::Tensor tensor;
  tf::decode(wire::payload_of(tf::attribute_of(constant.bytes, "value").value_or(""), 8), tensor);
  if (!tensor.has_numbers()) return 0;  // one with no values is all zeros
  if (element_count(tensor.view().shape) != 1) return std::nullopt;
  return load_at(tensor.view(), 0);
} catch (const std::exception&) {
  return std::nullopt;
}

bool is_training(const Node& node) {
  const std::optional<std::string_view> given = tf::attribute_of(node.bytes, "is_training");
  return !given || (!given->empty() && given->back() != 0);
}

constexpr uintptr_t kHomesOfNode = 1 << 16;

// Numbers that are no address, and that no other graph has.
uintptr_t reserve_homes(size_t nodes) {
  static std::atomic<uintptr_t> next = uintptr_t{1} << 63U;
  return next.fetch_add(nodes * kHomesOfNode);
}

}  // namespace

Exposure::Exposure(const graph::Body& body, const Request& request, const Segments& segments)
    : body_(body), request_(request), segments_(segments), first_home_(reserve_homes(body.nodes.size())) {
  describe_graph();
  find_lost_tensors();
  const auto expose = [&](const Input& tensor) {
    const Input root = root_of(tensor);
    exposed_.emplace(root.node, root.slot);
  };
  for (int32_t index = 0; index < std::ssize(body.nodes); ++index) {
    const Node& node = body.nodes[index];
    const OpSite& site = request.sites[index];
    for (const Input& input : node.inputs) {
      if (input.is_control()) continue;
      read_.emplace(input.node, input.slot);
      const bool is_inside =
          segments.segment_of[index] == segments.segment_of[root_of(input).node] && is_pure(index);
      const bool only_describes =
          segments.segment_of[index] < 0 && !site.type->passes_values && !node.is_stateful;
      if (!is_inside && !only_describes && !is_alias(index)) expose(input);
    }
    for (const Input& judged : judged_by(index)) expose(judged);
    if (site.type->gives_variance && is_training(node)) {
      for (int32_t slot = 0; slot <= kVarianceSlot; ++slot) read_.emplace(index, slot);
      expose({.node = index, .slot = kVarianceSlot});
    }
    for (int32_t slot = 0; slot < std::ssize(node.outputs); ++slot) {
      if (site.is_loss || request.ends.contains(node.name)) expose({.node = index, .slot = slot});
    }
  }
}

bool Exposure::is_pure(int32_t index) const {
  const Node& node = body_.nodes[index];
  const auto is_number = [](const Type& type) { return type.kind == Type::kNumber && !type.is_reference; };
  return request_.sites[index].type->kind == OpType::kComputes && !node.is_stateful && node.runs.empty() &&
         std::all_of(node.inputs.begin(), node.inputs.end(), [&](const Input& input) {
           return input.is_control() || is_number(type_of(body_, input));
         });
}

bool Exposure::is_alias(int32_t index) const {
  const Node& node = body_.nodes[index];
  constexpr std::array kAliases = {"Identity", "Reshape", "Squeeze", "ExpandDims", "StopGradient"};
  return std::find(kAliases.begin(), kAliases.end(), node.op) != kAliases.end() &&
         !request_.fed.contains(node.name) && !type_of(body_, node.inputs[0]).is_reference;
}

Input Exposure::root_of(Input tensor) const {
  while (is_alias(tensor.node)) tensor = body_.nodes[tensor.node].inputs[0];
  return tensor;
}

bool Exposure::is_left_out(const Input& tensor, size_t segment) const {
  const Input root = root_of(tensor);
  return !is_full_ && segments_.segment_of[root.node] == static_cast<int32_t>(segment) &&
         is_pure(root.node) && is_float(type_of(body_, root)) && !exposed_.contains({root.node, root.slot});
}

bool Exposure::is_read(int32_t node, int32_t slot) const {
  return slot == 0 || read_.contains({node, slot}) || request_.ends.contains(body_.nodes[node].name);
}

std::optional<uintptr_t> Exposure::home_of_copy(const Input& tensor, std::string_view device) const {
  const Input root = root_of(tensor);
  if (is_host(body_.nodes[root.node].device))
    return is_host(device) ? std::nullopt : std::optional<uintptr_t>(0);
  return segments_.segment_of[root.node] < 0 ? 0 : first_home_ + root.node * kHomesOfNode + root.slot;
}

uintptr_t Exposure::home_of_variable(const Input& handle) const {
  return first_home_ + handle.node * kHomesOfNode + handle.slot;
}

bool Exposure::is_lost(const Input& tensor) const {
  const Input root = root_of(tensor);
  return lost_.contains({root.node, root.slot});
}

// Truth values and indices that a NaN has decided look like any others, so no later gate would open for them.
void Exposure::find_lost_tensors() {
  const auto lose = [&](const Input& tensor, const Node& reader) {
    const Input root = root_of(tensor);
    if (!is_float(type_of(body_, root)) &&
        !(is_host(reader.device) && is_host(body_.nodes[root.node].device)))
      lost_.emplace(root.node, root.slot);
  };
  for (int32_t index = 0; index < std::ssize(body_.nodes); ++index) {
    const Node& node = body_.nodes[index];
    for (int32_t slot = 0; slot < std::ssize(node.outputs) && request_.ends.contains(node.name); ++slot)
      lose({.node = index, .slot = slot}, node);
    if (is_alias(index) || node.op == "LoopCond") continue;
    // A Switch only steers a value by its second input.
    for (const Input& input :
         std::span(node.inputs).first(node.op.ends_with("Switch") ? 1 : node.inputs.size())) {
      if (!input.is_control() && segments_.segment_of[index] != segments_.segment_of[root_of(input).node])
        lose(input, node);
    }
  }
}

size_t Exposure::value_for(const Input& tensor) {
  const Input root = root_of(tensor);
  const auto [known, is_new] = numbers_.try_emplace({root.node, root.slot}, tensors_.size());
  if (!is_new) return known->second;
  const OpType::Kind kind = request_.sites[root.node].type->kind;
  const Type type = type_of(body_, root);
  tensors_.push_back(root);
  // A variable is judged when it is written, or else has_stored_overflow() says so, which no gate can ask.
  const bool is_judged = kind == OpType::kReads && is_host(body_.nodes[root.node].device);
  return planner_.add_value({.dtype = type.kind == Type::kNumber ? type.dtype : DType::kUnknown,
                             .constant = kind == OpType::kConstant && is_float(type)
                                             ? number_in(body_.nodes[root.node])
                                             : std::nullopt,
                             .is_checked = kind == OpType::kConstant || is_judged});
}

void Exposure::describe_graph() {
  // All operands first, since only an input spells its tensor's name.
  std::vector<std::vector<size_t>> operands(body_.nodes.size());
  for (int32_t index = 0; index < std::ssize(body_.nodes); ++index) {
    for (const Input& input : body_.nodes[index].inputs) {
      if (!input.is_control() && !is_alias(index)) operands[index].push_back(value_for(input));
    }
  }
  for (int32_t index = 0; index < std::ssize(body_.nodes); ++index) {
    const Node& node = body_.nodes[index];
    std::vector<size_t> results;
    for (int32_t slot = 0; slot < std::ssize(node.outputs); ++slot) {
      const size_t result = value_for({.node = index, .slot = slot});
      if (!is_alias(index)) results.push_back(result);
      if (request_.ends.contains(node.name) || node.op == "LoopCond") planner_.add_result(result);
    }
    if (node.op == "_Retval") planner_.add_result(operands[index].at(0));
    const Op& op = *request_.sites[index].type->op;
    planner_.add_op(op.name, op.traits, std::move(operands[index]), std::move(results));
  }
}

std::vector<Input> Exposure::judged_by(int32_t index) const {
  if (segments_.segment_of[index] < 0 || request_.sites[index].type->kind != OpType::kComputes) return {};
  std::vector<Input> judged;
  for (const ProbePlanner::Probe& probe : planner_.probes_of(index)) {
    // Control inputs come last, so an operand's number is its input's.
    const Input& operand = body_.nodes[index].inputs[probe.operand];
    const Input root = root_of(operand);
    judged.push_back(numbers_.at({root.node, root.slot}) == probe.value ? operand : tensors_[probe.value]);
  }
  return judged;
}

}  // namespace whynan::tf_adapter
