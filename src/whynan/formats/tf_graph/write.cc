#include <algorithm>

#include "whynan/formats/tf_graph/attributes.h"
#include "whynan/formats/tf_graph/tf_graph.h"

namespace whynan::tf {
namespace {

using graph::Attribute;
using graph::Body;
using graph::Node;
using wire::add_text;
using wire::bytes;
using wire::Field;

struct ValueWriter {
  void operator()(Attribute::Removed) const {}
  void operator()(std::string_view text) const { out.add_bytes(2, text.data(), text.size()); }
  void operator()(int64_t number) const { out.add_int64(3, number); }
  void operator()(float number) const { out.add_float(4, number); }
  void operator()(bool flag) const { out.add_bool(5, flag); }
  void operator()(graph::Type type) const { out.add_enum(6, type.code); }
  void operator()(std::span<const std::string_view> texts) const {
    wire::put_message(out, 1, [&](wire::Writer& list) {
      for (const std::string_view text : texts) list.add_bytes(2, text.data(), text.size());
    });
  }
  void operator()(std::span<const graph::Type> types) const {
    wire::put_message(out, 1, [&](wire::Writer& list) {
      for (const graph::Type type : types) list.add_enum(6, type.code);
    });
  }

  wire::Writer& out;
};

bool keeps(const Node& node, std::string_view attribute) {
  return node.kept == Node::kAllAttributes ||
         (node.kept == Node::kTypeAttribute ? attribute == "T" : attribute.starts_with('_'));
}

// Takes the bodies in the order in which they were read.
class GraphWriter {
 public:
  explicit GraphWriter(const graph::Graph& graph) : next_(graph.bodies.begin()) {}

  void graph_def(std::string_view proto, Pieces& out) {
    body(*next_++, proto, 1, out, [&](const Field& field) {
      if (field.label != bytes(2)) return out.borrow(field.whole);
      wire::rewrite_each(field.whole, 2, out, [&](std::string_view library, Pieces& functions) {
        wire::rewrite_each(library, 1, functions,
                           [&](std::string_view one, Pieces& into) { function(one, into); });
      });
    });
  }

 private:
  void function(std::string_view proto, Pieces& out) {
    const Body& function = *next_++;
    auto result = function.results.begin();
    body(function, proto, 3, out, [&](const Field& field) {
      if (field.label != bytes(4) || !(result++)->is_edited) return out.borrow(field.whole);
      Pieces entry;
      add_text(entry, 1, result[-1].name);
      add_text(entry, 2, result[-1].source.text);
      wire::add_nested(out, 4, entry);
    });
  }

  template <class Other>
  void body(const Body& body, std::string_view proto, uint32_t node_field, Pieces& out, const Other& other) {
    // Fresh pages cost more than the writing, and growing would touch each twice.
    constexpr size_t kUsualNodeBytes = 200;
    if (body.role == Body::kMain) out.reserve(body.nodes.size() * kUsualNodeBytes);
    auto node = body.nodes.begin();
    wire::for_each_field(proto, [&](const Field& field) {
      if (field.label != bytes(node_field)) return other(field);
      if (!node->is_removed) node->is_edited ? write(*node, node_field, out) : out.borrow(field.whole);
      // The added ones follow the last of the file's.
      for (++node; node != body.nodes.end() && node->bytes.empty(); ++node) write(*node, node_field, out);
    });
  }

  void write(const Node& node, uint32_t node_field, Pieces& out) {
    node_.clear();
    add_text(node_, 1, node.name);
    add_text(node_, 2, node.op);
    for (const graph::Input& input : node.inputs) add_text(node_, 3, input.text);
    if (!node.device.empty()) add_text(node_, 4, node.device);
    is_written_.assign(node.patches.size(), false);
    wire::for_each_field(node.bytes, [&](const Field& field) {
      if (field.label >= bytes(1) && field.label <= bytes(4)) return;
      if (field.label != bytes(kAttributeField)) return node_.borrow(field.whole);
      const std::string_view name = wire::payload_of(field.payload, 1);
      const auto patch = std::find_if(node.patches.begin(), node.patches.end(),
                                      [&](const Attribute& one) { return one.name == name; });
      if (patch != node.patches.end()) {
        write(*patch);
        is_written_[patch - node.patches.begin()] = true;
      } else if (keeps(node, name)) {
        node_.borrow(field.whole);
      }
    });
    for (size_t index = 0; index < node.patches.size(); ++index) {
      if (!is_written_[index]) write(node.patches[index]);
    }
    wire::add_nested(out, node_field, node_);
  }

  void write(const Attribute& attribute) {
    if (std::holds_alternative<Attribute::Removed>(attribute.value)) return;
    entry_.clear();
    {
      wire::Writer entry(entry_);
      entry.add_bytes(1, attribute.name.data(), attribute.name.size());
      wire::Writer value(entry, 2);
      std::visit(ValueWriter{value}, attribute.value);
    }
    add_text(node_, kAttributeField, entry_);
  }

  std::vector<Body>::const_iterator next_;
  // Scratch, used again for each node.
  Pieces node_;
  std::string entry_;
  std::vector<bool> is_written_;
};

}  // namespace

void write_graph_def(std::string_view original, const graph::Graph& graph, Pieces& out) {
  GraphWriter(graph).graph_def(original, out);
}

void write_saved_model(std::string_view original, const graph::Graph& graph, Pieces& out) {
  GraphWriter writer(graph);
  wire::rewrite_each(original, 2, out, [&](std::string_view meta_graph, Pieces& into) {
    wire::rewrite_each(meta_graph, 2, into, [&](std::string_view graph_def, Pieces& nodes) {
      writer.graph_def(graph_def, nodes);
    });
  });
}

}  // namespace whynan::tf
