#include <fmt/core.h>

#include <algorithm>

#include "whynan/formats/onnx/node_writer.h"
#include "whynan/formats/onnx/onnx.h"

namespace whynan::onnx {
namespace {

using graph::Body;
using graph::kMark;
using graph::Node;

// Elements, -inf, +inf and NaN, as in tfdbg's CONCISE_HEALTH. Counts add up, so a loop gives their sum and a
// branch that is not taken gives zeros.
constexpr int64_t kCounts = 4;
constexpr int64_t kOpsetWithIsInf = 10;
constexpr int64_t kOpsetWithAxesInput = 13;
constexpr size_t kUsualAddedBytes = 1024;
constexpr size_t kMaxHealthOutputs = size_t{1} << 22U;
// Each call of a function has outputs of its own, so nested calls multiply them and lengthen their names.
constexpr size_t kMaxLiftedBytes = size_t{64} << 20U;
constexpr size_t kMaxOpenBodies = 256;

// Of the health vectors that one body holds: each one's name, less kHealthSuffix.
using Labels = std::vector<std::string>;

class HealthOutputs {
 public:
  HealthOutputs(graph::Graph& graph, graph::Selection& selection)
      : graph_(graph), selection_(selection), labels_(graph.bodies.size()) {}

  const Labels& export_all(int32_t index) {
    if (labels_[index]) return *labels_[index];
    Labels& labels = labels_[index].emplace(watch(index));
    for (const std::string& label : labels)
      NodeWriter(graph_.bodies[index]).add_output(health_name(label), kCounts);
    return labels;
  }

 private:
  static std::string health_name(std::string_view label) { return std::string(label).append(kHealthSuffix); }

  Labels watch(int32_t index) {
    Body& body = graph_.bodies[index];
    if (std::find(open_.begin(), open_.end(), index) != open_.end())
      throw Error(fmt::format("the function {} calls itself", body.name));
    if (open_.size() == kMaxOpenBodies) throw Error("functions call each other too deeply");
    if (body.opset < kOpsetWithIsInf && body.role == Body::kMain)
      throw Error(
          fmt::format("its opset is {}, and the health outputs need {}; onnx.version_converter raises it",
                      body.opset, kOpsetWithIsInf));
    if (body.opset < kOpsetWithIsInf || body.role == Body::kOther) {
      selection_.leave_out(fmt::format("{} can take no more outputs", body.name), std::ssize(body.nodes));
      return {};
    }
    open_.push_back(index);
    Labels labels;
    body.added_fields.reserve(body.nodes.size() * kUsualAddedBytes);  // growing would touch each page twice
    const std::string flat = fmt::format("{}flat_{}", kMark, index);
    bool has_flat = false;
    for (Node& node : body.nodes) {
      for (int32_t slot = 0; slot < std::ssize(node.outputs); ++slot) {
        if (!is_watched(body, node, slot)) continue;
        if (!std::exchange(has_flat, true)) NodeWriter(body).add_constant(flat, {-1});
        add_counts(body, node.outputs[slot], flat);
        labels.emplace_back(node.outputs[slot].name);
      }
      if (!node.runs.empty()) lift(body, node, labels);
      if (labels.size() > kMaxHealthOutputs)
        throw Error(fmt::format("it would get more than {} outputs; select fewer", kMaxHealthOutputs));
    }
    open_.pop_back();
    return labels;
  }

  bool is_watched(const Body& body, const Node& node, int32_t slot) {
    const graph::Output& output = node.outputs[slot];
    const auto [watch, is_named] =
        output.name.empty() ? graph::Selection::Choice{} : selection_.choose(body, node, slot);
    if (watch == nullptr) return false;
    if (output.type.kind == graph::Type::kNumber && info(output.type.dtype).kind == DTypeKind::kFloat)
      return true;
    if (is_named) {
      selection_.refuse(*watch, body, node, slot, "a health output");
    } else if (output.type.kind == graph::Type::kUnknown) {
      selection_.leave_out(fmt::format("the type that {} gives is unknown", node.op));
    }
    return false;
  }

  void add_counts(Body& body, const graph::Output& tensor, const std::string& flat) {
    // Short names, since they are most of what is added.
    const std::string prefix = fmt::format("{}{}", kMark, ++tensors_);
    const auto named = [&](std::string_view part) { return std::string(prefix).append(part); };
    NodeWriter out(body);
    // The tests take few types, and a function may be called with any.
    const bool is_wide = tensor.type.code == kDouble || body.role == Body::kFunction;
    const std::string cast = named("c");
    const std::string values = named("v");
    out.add("Cast", {tensor.name}, cast, {{"to", is_wide ? kDouble : kFloat}});
    out.add("Reshape", {cast, flat}, values);
    const auto count = [&](std::string_view part, std::string_view test,
                           std::initializer_list<NodeWriter::Integer> options) {
      std::string total = named(part);
      const std::string flags = total + "?";
      const std::string ones = total + "!";
      out.add(test, {values}, flags, options);
      out.add("Cast", {flags}, ones, {{"to", kInt64}});
      out.add("ReduceSum", {ones}, total);
      return total;
    };
    const std::string size = named("s");
    out.add("Shape", {values}, size);
    out.add("Concat",
            {size, count("-", "IsInf", {{"detect_positive", 0}}),
             count("+", "IsInf", {{"detect_negative", 0}}), count("n", "IsNaN", {})},
            health_name(tensor.name), {{"axis", 0}});
  }

  // The label of one of a body's health vectors outside `node`. `copies` bodies get an output for it.
  std::string lifted(const Node& node, std::string_view label, size_t copies = 1) {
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

  // Brings the health vectors of what a node runs out through its outputs.
  void lift(Body& body, Node& node, Labels& labels) {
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
      const std::string name = health_name(label);
      node.outputs.push_back({.name = graph_.keep({name, inner.role == Body::kLoop ? "_rows" : ""})});
      if (inner.role == Body::kLoop) add_sum_of_rows(body, node.outputs.back().name, name);
    }
  }

  // Both branches need all the outputs, in one order.
  void lift_branches(const Node& node, Labels& labels) {
    std::vector<Labels> own;
    for (const int32_t branch : node.runs) own.push_back(watch(branch));
    for (size_t owner = 0; owner < own.size(); ++owner) {
      for (const std::string& label : own[owner]) {
        labels.push_back(
            lifted(node, fmt::format("{}/{}", graph_.bodies[node.runs[owner]].name, label), own.size()));
        for (size_t branch = 0; branch < own.size(); ++branch) {
          NodeWriter out(graph_.bodies[node.runs[branch]]);
          const std::string name =
              branch == owner ? health_name(label) : health_name(labels.back()) + "_zeros";
          if (branch != owner) out.add_constant(name, std::vector<int64_t>(kCounts));
          out.add_output(name, kCounts);
        }
      }
    }
  }

  static void add_sum_of_rows(Body& body, std::string_view rows, const std::string& sum) {
    NodeWriter out(body);
    if (body.opset < kOpsetWithAxesInput)
      return out.add("ReduceSum", {rows}, sum, {{"axes", 0, true}, {"keepdims", 0}});
    out.add_constant(sum + "_axes", {0});
    out.add("ReduceSum", {rows, sum + "_axes"}, sum, {{"keepdims", 0}});
  }

  graph::Graph& graph_;
  graph::Selection& selection_;
  std::vector<std::optional<Labels>> labels_;
  std::vector<int32_t> open_;
  int64_t tensors_ = 0;
  size_t lifted_bytes_ = 0;
};

}  // namespace

int64_t add_health_outputs(graph::Graph& graph, graph::Selection& selection) {
  return std::ssize(HealthOutputs(graph, selection).export_all(0));
}

int64_t remove_health_outputs(graph::Graph& graph) {
  int64_t removed = 0;
  for (Body& body : graph.bodies) {
    for (Node& node : body.nodes) {
      if (std::erase_if(node.outputs,
                        [](const graph::Output& output) { return graph::is_marked(output.name); }) == 0)
        continue;
      while (!node.outputs.empty() && node.outputs.back().name.empty()) node.outputs.pop_back();
      node.is_edited = true;
      node.is_removed = node.outputs.empty();
      removed += node.is_removed ? 1 : 0;
    }
  }
  return removed;
}

}  // namespace whynan::onnx
