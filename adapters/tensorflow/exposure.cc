#include "exposure.h"

namespace whynan::tf_adapter {

using graph::Input;
using graph::Node;
using graph::Type;
using namespace op_flag;

Exposure::Exposure(const graph::Body& body, const Request& request, const Segments& segments)
    : body_(body), request_(request), segments_(segments) {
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

// In Adam's sqrt(v) + eps, only v can be infinite, and a variable is judged when it is written.
std::optional<Input> Exposure::source_of_infinity(Input divisor) const {
  const auto kind_of = [&](const Input& input) { return request_.sites[root_of(input).node].type->kind; };
  for (;;) {
    divisor = root_of(divisor);
    if (kind_of(divisor) == OpType::kConstant || kind_of(divisor) == OpType::kReads) return std::nullopt;
    const Node& node = body_.nodes[divisor.node];
    const bool is_wide = type_of(body_, divisor).dtype != DType::kFloat16;
    const bool adds = is_wide && (node.op == "Add" || node.op == "AddV2");
    if (node.op == "Sqrt" || (adds && kind_of(node.inputs[1]) == OpType::kConstant)) {
      divisor = node.inputs[0];
    } else if (adds && kind_of(node.inputs[0]) == OpType::kConstant) {
      divisor = node.inputs[1];
    } else {
      return divisor;
    }
  }
}

std::vector<Input> Exposure::judged_by(int32_t index) const {
  const Node& node = body_.nodes[index];
  const OpSite& site = request_.sites[index];
  if (segments_.segment_of[index] < 0 || site.type->kind != OpType::kComputes || node.outputs.empty())
    return {};
  const OpTraits& op = site.type->op->traits;
  const Type result = node.outputs.back().type;
  std::vector<Input> judged;
  const bool saturates = op.is(kClamps) && result.dtype == DType::kFloat16;
  if (saturates || (site.type->judges_inputs() && (!is_float(result) || !op.is(kCasts | kMoves)))) {
    std::copy_if(node.inputs.begin(), node.inputs.end(), std::back_inserter(judged),
                 [&](const Input& input) { return is_float(type_of(body_, input)); });
  } else if (op.is(kDivides) && is_float(result) &&
             !(node.op == "Pow" && body_.nodes[node.inputs[1].node].op == "Const")) {
    if (const std::optional<Input> source = source_of_infinity(node.inputs[op.divisor]))
      judged.push_back(*source);
  }
  return judged;
}

}  // namespace whynan::tf_adapter
