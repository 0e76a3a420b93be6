#include <fmt/core.h>

#include <unordered_set>

#include "whynan/formats/onnx/onnx.h"
#include "whynan/formats/onnx/schema.h"

namespace whynan::onnx {
namespace {

using graph::Body;
using graph::Node;
using wire::bytes;
using wire::payload_of;

constexpr size_t kMaxDepth = 64;

int64_t standard_opset(std::string_view owner, uint32_t field) {
  int64_t version = 0;
  wire::for_each(owner, field, [&](std::string_view import) {
    const std::string_view domain = payload_of(import, 1);
    if (domain.empty() || domain == "ai.onnx") version = wire::number_of(import, 2).value_or(0);
  });
  return version;
}

Body::Role role_under(const Node& node) {
  if (node.op == "If") return Body::kBranch;
  // These list something for each of a Scan's outputs.
  const bool lists_outputs = !attribute_of(node, "scan_output_axes").empty() ||
                             !attribute_of(node, "scan_output_directions").empty();
  return node.op == "Loop" || (node.op == "Scan" && !lists_outputs) ? Body::kLoop : Body::kOther;
}

class ModelReader {
 public:
  ModelReader(graph::Graph& graph, std::set<std::string>& data_files, bool in_any_order)
      : graph_(graph), data_files_(data_files), in_any_order_(in_any_order) {}

  void read(std::string_view model) {
    if (payload_of(model, 8).empty()) throw Error("the model imports no opset, as when its end is cut off");
    graph_.bodies.emplace_back();
    wire::for_each(model, kModelFunctions, [&](std::string_view function) {
      functions_[{payload_of(function, 10), payload_of(function, 1), payload_of(function, 13)}] =
          static_cast<int32_t>(graph_.bodies.size());
      graph_.bodies.push_back({.name = payload_of(function, 1),
                               .role = Body::kFunction,
                               .bytes = function,
                               .opset = standard_opset(function, 9)});
    });
    graph_.bodies[0] = {.bytes = payload_of(model, kModelGraph), .opset = standard_opset(model, 8)};
    for (size_t index = 0, count = graph_.bodies.size(); index < count; ++index) read_body(index);
  }

 private:
  void read_body(size_t index) {
    if (scopes_.size() == kMaxDepth)
      throw Error(fmt::format("subgraphs are nested more than {} deep", kMaxDepth));
    Body body = std::move(graph_.bodies[index]);  // the list grows meanwhile
    const BodyFields fields = fields_of(body);
    size_t count = 0;
    wire::for_each(body.bytes, fields.nodes, [&](std::string_view) { ++count; });
    body.nodes.reserve(count);
    scopes_.emplace_back().reserve(count);
    wire::for_each(body.bytes, fields.inputs,
                   [&](std::string_view input) { define(name_of_value(body, input)); });
    if (body.role != Body::kFunction) {
      wire::for_each(body.bytes, kGraphInitializers,
                     [&](std::string_view tensor) { define(note_tensor(tensor)); });
      wire::for_each(body.bytes, kGraphSparseInitializers,
                     [&](std::string_view sparse) { define(note_sparse(sparse)); });
    }
    wire::for_each(body.bytes, fields.nodes,
                   [&](std::string_view node) { body.nodes.push_back(read_node(node, body.opset)); });
    wire::for_each(body.bytes, fields.outputs, [&](std::string_view output) {
      const std::string_view name = name_of_value(body, output);
      expect_defined(name, "the graph's output");
      body.results.push_back({name});
    });
    scopes_.pop_back();
    graph_.bodies[index] = std::move(body);
  }

  Node read_node(std::string_view proto, int64_t opset) {
    Node node{.bytes = proto, .is_known = true};
    std::string_view domain;
    std::string_view overload;
    wire::read(proto, [&](uint32_t label, wire::Reader& in) {
      if (label == bytes(1)) node.inputs.push_back({wire::view(in)});
      if (label == bytes(2)) node.outputs.push_back({.name = wire::view(in)});
      if (label == bytes(3)) node.name = wire::view(in);
      if (label == bytes(4)) node.op = wire::view(in);
      if (label == bytes(7)) domain = wire::view(in);
      if (label == bytes(8)) overload = wire::view(in);
    });
    if (node.name.empty() && !node.outputs.empty()) node.name = node.outputs[0].name;
    if (node.op.empty()) throw Error("a node has no op");
    for (const graph::Input& input : node.inputs) expect_defined(input.text, node.name);
    wire::for_each(proto, kNodeAttributes,
                   [&](std::string_view attribute) { read_attribute(node, attribute, opset); });
    if (const auto callee = functions_.find({domain, node.op, overload}); callee != functions_.end())
      node.runs.push_back(callee->second);
    for (const graph::Output& output : node.outputs) define(output.name);
    return node;
  }

  void read_attribute(Node& node, std::string_view attribute, int64_t opset) {
    wire::for_each_field(attribute, [&](const wire::Field& field) {
      if (field.label == bytes(5) || field.label == bytes(10)) note_tensor(field.payload);
      if (field.label == bytes(22) || field.label == bytes(23)) note_sparse(field.payload);
      if (field.label != bytes(kAttributeGraph) && field.label != bytes(kAttributeGraphs)) return;
      node.runs.push_back(static_cast<int32_t>(graph_.bodies.size()));
      graph_.bodies.push_back({.name = payload_of(attribute, 1),
                               .role = role_under(node),
                               .bytes = field.payload,
                               .opset = opset});
      read_body(graph_.bodies.size() - 1);
    });
  }

  // Both return its name.
  std::string_view note_tensor(std::string_view tensor) {
    wire::for_each(tensor, 13, [&](std::string_view entry) {
      if (payload_of(entry, 1) == "location") data_files_.emplace(payload_of(entry, 2));
    });
    return payload_of(tensor, 8);
  }
  std::string_view note_sparse(std::string_view sparse) {
    note_tensor(payload_of(sparse, 2));
    return note_tensor(payload_of(sparse, 1));
  }

  void define(std::string_view name) { scopes_.back().insert(name); }

  void expect_defined(std::string_view name, std::string_view reader) const {
    if (in_any_order_ || name.empty()) return;  // an optional input has no name
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      if (scope->contains(name)) return;
    }
    throw Error(fmt::format("{} has the input {}, which is not in the graph before it", reader, name));
  }

  graph::Graph& graph_;
  std::set<std::string>& data_files_;
  bool in_any_order_;
  std::map<std::array<std::string_view, 3>, int32_t> functions_;  // by domain, name and overload
  std::vector<std::unordered_set<std::string_view>> scopes_;
};

}  // namespace

graph::Graph read_model(std::string_view model, std::set<std::string>& data_files, bool in_any_order) {
  graph::Graph graph;
  ModelReader(graph, data_files, in_any_order).read(model);
  return graph;
}

}  // namespace whynan::onnx
