#include <fmt/core.h>

#include <algorithm>

#include "whynan/formats/onnx/lifted_outputs.h"
#include "whynan/formats/onnx/node_writer.h"
#include "whynan/formats/onnx/onnx.h"

namespace whynan::onnx {
namespace {

using graph::Body;
using graph::kMark;
using graph::Node;

// Elements, -inf, +inf and NaN, as in tfdbg's CONCISE_HEALTH.
constexpr int64_t kCounts = 4;
constexpr int64_t kOpsetWithIsInf = 10;
constexpr size_t kUsualAddedBytes = 1024;

class HealthOutputs final : public LiftedOutputs {
 public:
  HealthOutputs(graph::Graph& graph, graph::Selection& selection)
      : LiftedOutputs(graph, {kHealthSuffix, kInt64, kCounts}), selection_(selection) {}

 private:
  bool enter(Body& body) override {
    if (body.opset < kOpsetWithIsInf && body.role == Body::kMain)
      throw Error(
          fmt::format("its opset is {}, and the health outputs need {}; onnx.version_converter raises it",
                      body.opset, kOpsetWithIsInf));
    if (body.opset < kOpsetWithIsInf || body.role == Body::kOther) {
      selection_.leave_out(fmt::format("{} can take no more outputs", body.name), std::ssize(body.nodes));
      return false;
    }
    body.added_fields.reserve(body.nodes.size() * kUsualAddedBytes);  // growing would touch each page twice
    return true;
  }

  void measure(Body& body, const Node& node, Labels& labels) override {
    for (int32_t slot = 0; slot < std::ssize(node.outputs); ++slot) {
      if (!is_watched(body, node, slot)) continue;
      add_counts(body, node.outputs[slot], flat_shape(body));
      labels.emplace_back(node.outputs[slot].name);
    }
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
            name_of(tensor.name), {{"axis", 0}});
  }

  graph::Selection& selection_;
  int64_t tensors_ = 0;
};

}  // namespace

int64_t add_health_outputs(graph::Graph& graph, graph::Selection& selection) {
  return std::ssize(HealthOutputs(graph, selection).add());
}

int64_t remove_health_outputs(graph::Graph& graph) {
  int64_t removed = 0;
  for (Body& body : graph.bodies) {
    std::erase_if(body.results, [](const Body::Result& result) { return graph::is_marked(result.name); });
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
