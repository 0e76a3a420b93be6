#include <algorithm>

#include "whynan/formats/onnx/onnx.h"
#include "whynan/formats/onnx/schema.h"

namespace whynan::onnx {
namespace {

using graph::Body;
using wire::bytes;
using wire::Field;

void write_body(const graph::Graph& graph, const Body& body, Pieces& out);

void write_node(const graph::Graph& graph, const graph::Node& node, Pieces& out) {
  for (const graph::Input& input : node.inputs) wire::add_text(out, 1, input.text);
  for (const graph::Output& output : node.outputs) wire::add_text(out, 2, output.name);
  auto subgraph = node.runs.begin();
  wire::for_each_field(node.bytes, [&](const Field& field) {
    if (field.label == bytes(1) || field.label == bytes(2)) return;
    if (field.label != bytes(kNodeAttributes)) return out.borrow(field.whole);
    Pieces attribute;
    wire::for_each_field(field.payload, [&](const Field& part) {
      if (part.label != bytes(kAttributeGraph) && part.label != bytes(kAttributeGraphs))
        return attribute.borrow(part.whole);
      Pieces inner;
      write_body(graph, graph.bodies[*subgraph++], inner);
      wire::add_nested(attribute, part.label == bytes(kAttributeGraph) ? kAttributeGraph : kAttributeGraphs,
                       inner);
    });
    wire::add_nested(out, kNodeAttributes, attribute);
  });
}

void write_body(const graph::Graph& graph, const Body& body, Pieces& out) {
  const BodyFields fields = fields_of(body);
  auto node = body.nodes.begin();
  const bool is_stripped = std::ranges::none_of(
      body.results, [](const Body::Result& result) { return graph::is_marked(result.name); });
  wire::for_each_field(body.bytes, [&](const Field& field) {
    if (field.label == bytes(fields.nodes)) {
      const graph::Node& one = *node++;
      if (one.is_removed) return;
      if (!one.is_edited && one.runs.empty()) return out.borrow(field.whole);
      Pieces inner;
      write_node(graph, one, inner);
      return wire::add_nested(out, fields.nodes, inner);
    }
    // What `strip` has taken away.
    const bool is_ours =
        (field.label == bytes(fields.outputs) && graph::is_marked(name_of_value(body, field.payload))) ||
        (field.label == bytes(fields.value_infos) && graph::is_marked(wire::payload_of(field.payload, 1)));
    if (!is_ours || !is_stripped) out.borrow(field.whole);
  });
  out.borrow(body.added_fields);
}

}  // namespace

void write_model(std::string_view original, const graph::Graph& graph, Pieces& out) {
  size_t function = 0;
  wire::for_each_field(original, [&](const Field& field) {
    const bool is_function = field.label == bytes(kModelFunctions);
    if (!is_function && field.label != bytes(kModelGraph)) return out.borrow(field.whole);
    Pieces body;
    write_body(graph, graph.bodies[is_function ? ++function : 0], body);
    wire::add_nested(out, is_function ? kModelFunctions : kModelGraph, body);
  });
}

}  // namespace whynan::onnx
