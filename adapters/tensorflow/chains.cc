#include "chains.h"

#include <vector>

#include "whynan/formats/tf_graph/attributes.h"

namespace whynan::tf_adapter {
namespace {

// Of a NodeDef.
constexpr uint32_t kName = 1, kOp = 2, kInput = 3, kDevice = 4;

bool is_chain(std::string_view node) { return wire::payload_of(node, kOp) == "_UnaryOpsComposition"; }

// The last node keeps the name. python/whynan/_tensorflow/nodes.py reads those of the others.
void write_chain(std::string_view node, std::string& graph_def) {
  std::vector<std::string_view> ops;
  wire::for_each(wire::payload_of(tf::attribute_of(node, "op_names").value_or(""), 1), 2,
                 [&](std::string_view op) { ops.push_back(op); });
  std::vector<std::string> inputs;
  wire::for_each(node, kInput, [&](std::string_view input) { inputs.emplace_back(input); });
  for (size_t left = ops.size(); const std::string_view op : ops) {
    std::string name(wire::payload_of(node, kName));
    if (--left > 0) name += "/before_" + std::to_string(left);
    write_unary_op(name, op, inputs, node, graph_def);
    inputs = {name};
  }
}

}  // namespace

void write_unary_op(std::string_view name, std::string_view op, std::span<const std::string> inputs,
                    std::string_view like, std::string& graph_def) {
  wire::Writer out(graph_def);
  wire::put_message(out, 1, [&](wire::Writer& proto) {
    wire::put(proto, kName, name);
    wire::put(proto, kOp, op);
    for (const std::string& input : inputs) wire::put(proto, kInput, input);
    wire::put(proto, kDevice, wire::payload_of(like, kDevice));
    wire::for_each(like, tf::kAttributeField, [&](std::string_view entry) {
      if (wire::payload_of(entry, 1) == "T") wire::put(proto, tf::kAttributeField, entry);
    });
  });
}

std::string with_chains_apart(std::string_view graph_def) {
  bool has_chains = false;
  wire::for_each(graph_def, 1, [&](std::string_view node) { has_chains = has_chains || is_chain(node); });
  std::string apart;
  if (!has_chains) return apart;
  wire::for_each_field(graph_def, [&](const wire::Field& field) {
    if (field.label == wire::bytes(1) && is_chain(field.payload)) return write_chain(field.payload, apart);
    apart += field.whole;
  });
  return apart;
}

}  // namespace whynan::tf_adapter
