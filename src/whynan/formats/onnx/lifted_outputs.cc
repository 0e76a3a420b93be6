#include "whynan/formats/onnx/lifted_outputs.h"

#include <fmt/core.h>

#include <algorithm>

#include "whynan/formats/onnx/node_writer.h"

namespace whynan::onnx {
namespace {

using graph::Body;
using graph::Node;

constexpr int64_t kOpsetWithAxesInput = 13;
constexpr size_t kMaxOutputs = size_t{1} << 22U;
// Each call of a function has outputs of its own, so nested calls multiply them and lengthen their names.
constexpr size_t kMaxLiftedBytes = size_t{64} << 20U;
constexpr size_t kMaxOpenBodies = 256;

void add_sum_of_rows(Body& body, std::string_view rows, const std::string& sum) {
  NodeWriter out(body);
  if (body.opset < kOpsetWithAxesInput)
    return out.add("ReduceSum", {rows}, sum, {{"axes", 0, true}, {"keepdims", 0}});
  out.add_constant(sum + "_axes", {0});
  out.add("ReduceSum", {rows, sum + "_axes"}, sum, {{"keepdims", 0}});
}

}  // namespace

const std::string& LiftedOutputs::flat_shape(Body& body) {
  const auto index = &body - graph_.bodies.data();
  std::string& name = flat_shapes_[index];
  if (name.empty()) {
    name = fmt::format("{}_flat_{}", form_.suffix, index);
    NodeWriter(body).add_constant(name, {-1});
  }
  return name;
}

const LiftedOutputs::Labels& LiftedOutputs::export_all(int32_t index) {
  if (labels_[index]) return *labels_[index];
  Labels& labels = labels_[index].emplace(watch(index));
  for (const std::string& label : labels)
    NodeWriter(graph_.bodies[index]).add_output(name_of(label), form_.length, form_.type);
  return labels;
}

LiftedOutputs::Labels LiftedOutputs::watch(int32_t index) {
  Body& body = graph_.bodies[index];
  if (std::find(open_.begin(), open_.end(), index) != open_.end())
    throw Error(fmt::format("the function {} calls itself", body.name));
  if (open_.size() == kMaxOpenBodies) throw Error("functions call each other too deeply");
  if (!enter(body)) return {};
  open_.push_back(index);
  Labels labels;
  for (Node& node : body.nodes) {
    measure(body, node, labels);
    if (!node.runs.empty()) lift(body, node, labels);
    if (labels.size() > kMaxOutputs)
      throw Error(fmt::format("it would get more than {} outputs; select fewer", kMaxOutputs));
  }
  open_.pop_back();
  return labels;
}

// The label of one of a body's measures outside `node`. `copies` bodies get an output for it.
std::string LiftedOutputs::lifted(const Node& node, std::string_view label, size_t copies) {
  if (node.outputs.empty()) throw Error(fmt::format("a node with the op {} has no outputs", node.op));
  std::string outer = fmt::format("{}/{}", node.outputs[0].name, label);
  lifted_bytes_ += copies * (sizeof(std::string) + outer.size());
  if (lifted_bytes_ > kMaxLiftedBytes) {
    throw Error(fmt::format(
        "the outputs of its functions and subgraphs would need over {} MiB of names; select fewer",
        kMaxLiftedBytes >> 20U));
  }
  return outer;
}

// Brings the measures of what a node runs out through its outputs.
void LiftedOutputs::lift(Body& body, Node& node, Labels& labels) {
  const Body& inner = graph_.bodies[node.runs.back()];
  const size_t first = labels.size();
  const size_t conditions = node.op == "Loop" ? 1 : 0;
  if (inner.results.size() < conditions)
    throw Error(fmt::format("the body of the Loop {} has no outputs", node.name));
  if (inner.role == Body::kBranch) {
    lift_branches(node, labels);
  } else {
    for (const std::string& label : export_all(node.runs.back())) labels.push_back(lifted(node, label));
  }
  if (labels.size() == first) return;
  // It may have left out some at the end.
  node.outputs.resize(std::max(node.outputs.size(), inner.results.size() - conditions));
  node.is_edited = true;
  for (const std::string& label : std::span(labels).subspan(first)) {
    const std::string name = name_of(label);
    node.outputs.push_back({.name = graph_.keep({name, inner.role == Body::kLoop ? "_rows" : ""})});
    if (inner.role == Body::kLoop) add_sum_of_rows(body, node.outputs.back().name, name);
  }
}

// Both branches need all the outputs, in one order.
void LiftedOutputs::lift_branches(const Node& node, Labels& labels) {
  std::vector<Labels> own;
  for (const int32_t branch : node.runs) own.push_back(watch(branch));
  for (size_t owner = 0; owner < own.size(); ++owner) {
    for (const std::string& label : own[owner]) {
      labels.push_back(
          lifted(node, fmt::format("{}/{}", graph_.bodies[node.runs[owner]].name, label), own.size()));
      for (size_t branch = 0; branch < own.size(); ++branch) {
        NodeWriter out(graph_.bodies[node.runs[branch]]);
        const std::string name = branch == owner ? name_of(label) : name_of(labels.back()) + "_zeros";
        if (branch != owner) out.add_constant(name, std::vector<int64_t>(form_.length), form_.type);
        out.add_output(name, form_.length, form_.type);
      }
    }
  }
}

}  // namespace whynan::onnx
