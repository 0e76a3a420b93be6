#include <fmt/core.h>

#include <charconv>
#include <unordered_map>

#include "whynan/formats/tf_graph/attributes.h"
#include "whynan/formats/tf_graph/tf_graph.h"

namespace whynan::tf {
namespace {

using graph::Body;
using graph::Input;
using graph::kNoNode;
using graph::Node;
using wire::bytes;
using wire::payload_of;

Node read_node(std::string_view proto) {
  Node node{.bytes = proto};
  wire::read(proto, [&](uint32_t label, wire::Reader& in) {
    if (label == bytes(1)) node.name = wire::view(in);
    if (label == bytes(2)) node.op = wire::view(in);
    if (label == bytes(3)) node.inputs.push_back({wire::view(in)});
    if (label == bytes(4)) node.device = wire::view(in);
  });
  if (node.name.empty() || node.op.empty()) throw Error("a node has no name or no op");
  return node;
}

// Finds the nodes that the inputs of one body name.
class Wiring {
 public:
  Wiring(Body& body, std::string_view proto, uint32_t node_field) : body_(body) {
    size_t count = 0;
    wire::for_each(proto, node_field, [&](std::string_view) { ++count; });
    body.nodes.reserve(
        count * (body.role == Body::kMain ? 3 : 1));  // untouched room, which spares `instrument` a move
    indices_.reserve(count);
    wire::for_each(proto, node_field, [&](std::string_view node) {
      const std::string_view name = body.nodes.emplace_back(read_node(node)).name;
      if (!indices_.emplace(name, body.nodes.size() - 1).second)
        throw Error(fmt::format("two nodes are named {}", graph::full_name(body, name)));
    });
  }

  void add_argument(std::string_view name) { indices_.emplace(name, kNoNode); }

  void connect(Input& input, std::string_view reader) const {
    const std::string_view text = input.text.substr(input.is_control() ? 1 : 0);
    // The names that the runtime gives its debug nodes have a colon of their own.
    auto found = text.starts_with("__dbg_") ? indices_.find(text) : indices_.end();
    if (found == indices_.end()) found = indices_.find(text.substr(0, text.find(':')));
    bool is_valid = found != indices_.end();
    if (is_valid && body_.role == Body::kMain && found->first.size() < text.size()) {
      const auto [end, error] =
          std::from_chars(&text[found->first.size()] + 1, text.data() + text.size(), input.slot);
      is_valid = error == std::errc() && end == text.data() + text.size() && input.slot >= 0;
    }
    if (!is_valid)
      throw Error(fmt::format("{} has the input {}, which is not in the graph",
                              graph::full_name(body_, reader), input.text));
    input.node = found->second;
  }

  void connect_nodes() const {
    for (Node& node : body_.nodes) {
      for (Input& input : node.inputs) connect(input, node.name);
      wire::for_each(payload_of(attribute_of(node.bytes, "_class").value_or(""), 1), 2,
                     [&](std::string_view group) {
                       if (group.starts_with(graph::kColocation))
                         mark_fetched(group.substr(graph::kColocation.size()));
                     });
    }
  }

  bool mark_fetched(std::string_view tensor, bool is_in_context = false) const {
    const auto found = indices_.find(tensor.substr(0, tensor.find(':')));
    if (found == indices_.end() || found->second == kNoNode) return false;
    body_.nodes[found->second].is_fetched = true;
    body_.nodes[found->second].is_in_context |= is_in_context;
    return true;
  }

  // A collection may hold messages of any type, so every text in it counts that is a node's or a tensor's
  // name.
  void mark_named_in(std::string_view message, bool is_in_context, int depth = 0) const try {
    constexpr int kMaxDepth = 64;
    wire::for_each_field(message, [&](const wire::Field& field) {
      if (!field.payload.empty() && !mark_fetched(field.payload, is_in_context) && depth < kMaxDepth)
        mark_named_in(field.payload, is_in_context, depth + 1);
    });
  } catch (const Error&) {  // it was plain text
  }

 private:
  Body& body_;
  std::unordered_map<std::string_view, int32_t> indices_;
};

Body read_function(std::string_view proto) {
  const std::string_view signature = payload_of(proto, 1);
  Body body{.name = payload_of(signature, 1), .role = Body::kFunction, .bytes = proto};
  Wiring wiring(body, proto, 3);
  wire::for_each(signature, 2,
                 [&](std::string_view argument) { wiring.add_argument(payload_of(argument, 1)); });
  wiring.connect_nodes();
  wire::for_each(proto, 4, [&](std::string_view entry) {
    Body::Result& result =
        body.results.emplace_back(Body::Result{payload_of(entry, 1), {payload_of(entry, 2)}});
    wiring.connect(result.source, result.name);
    wiring.mark_fetched(result.source.text);
  });
  wire::for_each(proto, 6, [&](std::string_view entry) { wiring.mark_fetched(payload_of(entry, 2)); });
  return body;
}

// The main body, and then its functions.
void add_graph_def(graph::Graph& graph, std::string_view graph_def, std::string_view meta_graph) {
  Body main;
  const Wiring wiring(main, graph_def, 1);
  if (main.nodes.empty()) throw Error("the graph has no nodes");
  wiring.connect_nodes();
  wire::for_each_field(meta_graph, [&](const wire::Field& field) {
    if (field.label == bytes(1) || field.label == bytes(2)) return;  // the ops and the graph itself
    wiring.mark_named_in(field.payload,
                         field.label == bytes(4) && payload_of(field.payload, 1).ends_with("_context"));
  });
  graph.bodies.push_back(std::move(main));
  wire::for_each(graph_def, 2, [&](std::string_view library) {
    wire::for_each(library, 1,
                   [&](std::string_view function) { graph.bodies.push_back(read_function(function)); });
  });
  graph.integer_attribute = [](const Node& node, std::string_view name) {
    return wire::number_of(attribute_of(node.bytes, name).value_or(""), 3);
  };
}

}  // namespace

graph::Graph read_graph_def(std::string_view graph_def) {
  graph::Graph graph;
  add_graph_def(graph, graph_def, {});
  return graph;
}

graph::Graph read_saved_model(std::string_view saved_model) {
  graph::Graph graph;
  wire::for_each(saved_model, 2, [&](std::string_view meta_graph) {
    wire::for_each(meta_graph, 2,
                   [&](std::string_view graph_def) { add_graph_def(graph, graph_def, meta_graph); });
  });
  if (graph.bodies.empty()) throw Error("the SavedModel has no graph");
  return graph;
}

std::vector<std::string_view> op_lists_of(std::string_view saved_model) {
  std::vector<std::string_view> lists;
  wire::for_each(saved_model, 2, [&](std::string_view meta_graph) {
    lists.push_back(payload_of(payload_of(meta_graph, 1), 2));
  });
  return lists;
}

std::vector<TensorWatch> read_debug_options(std::string_view debug_options) {
  std::vector<TensorWatch> watches;
  wire::for_each(debug_options, 4, [&](std::string_view proto) {
    auto& [watch, specs] = watches.emplace_back();
    watch.node = payload_of(proto, 1);
    watch.slot = static_cast<int32_t>(wire::number_of(proto, 2).value_or(0));
    wire::for_each(proto, 3, [&specs = specs](std::string_view spec) { specs.emplace_back(spec); });
    wire::for_each(proto, 4, [&urls = watch.urls](std::string_view url) { urls.emplace_back(url); });
    watch.tolerates_failures = wire::number_of(proto, 5).value_or(0) != 0;
  });
  return watches;
}

}  // namespace whynan::tf
