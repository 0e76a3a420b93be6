#include <fmt/core.h>

#include <algorithm>
#include <unordered_map>

#include "whynan/formats/tensorflow/tensor.h"
#include "whynan/formats/tf_graph/attributes.h"
#include "whynan/formats/tf_graph/tf_graph.h"

namespace whynan::tf {
namespace {

using graph::Body;
using graph::Node;
using graph::Type;
using wire::number_of;
using wire::payload_of;

// A few bytes could otherwise ask for any amount of memory.
constexpr int64_t kMaxOutputs = 1 << 16;
constexpr int64_t kUsualOutputs = 8;
constexpr int64_t kMaxUnusualOutputs = 1 << 20;  // of all nodes together

void check_room(const Node& node, int64_t count) {
  if (count < 0 || count > kMaxOutputs - std::ssize(node.outputs))
    throw Error(fmt::format("the outputs of {} are past the limit of {}", node.name, kMaxOutputs));
}

Type tf_type_of(int64_t number, bool is_reference) {
  constexpr int64_t kReference = 100;
  const auto code = static_cast<int32_t>(number % kReference);
  const DType dtype = dtype_of(code);
  const bool is_quantised = (code >= 11 && code <= 13) || code == 15 || code == 16;
  const Type::Kind kind = code == kString            ? Type::kString
                          : code == 20               ? Type::kResource
                          : code == 21               ? Type::kVariant
                          : is_quantised             ? Type::kQuantised
                          : dtype != DType::kUnknown ? Type::kNumber
                                                     : Type::kUnknown;
  return {code, dtype, kind, is_reference || number > kReference};
}

struct OpDef {
  struct Result {
    std::string_view name, type_attribute, count_attribute, list_attribute;
    int64_t type;
    bool is_reference;
  };

  explicit OpDef(std::string_view proto) : is_stateful(number_of(proto, 17).value_or(0) != 0) {
    wire::for_each(proto, 3, [&](std::string_view result) {
      results.push_back({payload_of(result, 1), payload_of(result, 4), payload_of(result, 5),
                         payload_of(result, 6), number_of(result, 3).value_or(0),
                         number_of(result, 16).value_or(0) != 0});
    });
    wire::for_each(proto, 4, [&](std::string_view attribute) {
      defaults[payload_of(attribute, 1)] = payload_of(attribute, 3);
    });
  }

  bool is_stateful;
  std::vector<Result> results;
  std::map<std::string_view, std::string_view> defaults;
};

// False where an attribute is missing, or is a function's own parameter.
bool add_outputs(graph::Graph& graph, const Body& body, Node& node, const OpDef& op) {
  const auto attribute = [&](std::string_view name) {
    const auto usual = op.defaults.find(name);
    return attribute_of(node.bytes, name).value_or(usual != op.defaults.end() ? usual->second : "");
  };
  std::vector<int64_t> types;
  for (const OpDef::Result& result : op.results) {
    types.clear();
    if (!result.list_attribute.empty()) {
      wire::read(payload_of(attribute(result.list_attribute), 1), [&](uint32_t, wire::Reader& in) {
        if (in.tag() == 6) wire::read_integers(in, types);
      });
      check_room(node, std::ssize(types));
    } else {
      const auto type =
          result.type_attribute.empty() ? result.type : number_of(attribute(result.type_attribute), 6);
      const auto count = result.count_attribute.empty() ? 1 : number_of(attribute(result.count_attribute), 3);
      if (!type || !count) return false;
      check_room(node, *count);
      types.assign(static_cast<size_t>(*count), *type);
    }
    for (size_t index = 0; index < types.size(); ++index) {
      node.outputs.push_back(
          {tf_type_of(types[index], result.is_reference),
           body.role == Body::kFunction ? graph.keep({":", result.name, ":", std::to_string(index)}) : ""});
    }
  }
  return true;
}

void find_slot(const Body& body, graph::Input& input, std::string_view reader) {
  if (input.is_control() || input.node == graph::kNoNode || !body.nodes[input.node].is_known) return;
  const Node& source = body.nodes[input.node];
  if (body.role == Body::kFunction) {
    const std::string_view port = input.text.substr(source.name.size());
    const auto found = std::find_if(source.outputs.begin(), source.outputs.end(),
                                    [&](const graph::Output& output) { return output.name == port; });
    // It may name a whole list.
    input.slot = found != source.outputs.end() ? static_cast<int32_t>(found - source.outputs.begin()) : -1;
  } else if (input.slot >= std::ssize(source.outputs)) {
    throw Error(
        fmt::format("{} has the input {}, but {} has no such output", reader, input.text, source.name));
  }
}

bool must_compile(std::string_view owner) {
  return number_of(attribute_of(owner, "_XlaMustCompile").value_or(""), 5).value_or(0) != 0;
}

using Functions =
    std::unordered_map<std::string_view, std::vector<int32_t>>;  // a SavedModel may have several graphs

void find_callees(Node& node, const Functions& functions) {
  node.runs.clear();
  const auto add = [&](std::string_view name) {
    const auto found = functions.find(name);
    if (found != functions.end())
      node.runs.insert(node.runs.end(), found->second.begin(), found->second.end());
  };
  add(node.op);
  for_each_attribute(node.bytes, [&](std::string_view, std::string_view value) {
    add(payload_of(payload_of(value, 10), 1));
    wire::for_each(payload_of(value, 1), 9, [&](std::string_view function) { add(payload_of(function, 1)); });
  });
}

void find_unwatchable(graph::Graph& graph, const Functions& functions) {
  std::vector<int32_t> compiled;
  for (int32_t index = 0; index < std::ssize(graph.bodies); ++index) {
    Body& body = graph.bodies[index];
    if (body.name.starts_with("__inference__traced_"))
      body.unwatchable = "they only save or restore variables";
    if (must_compile(body.bytes)) compiled.push_back(index);
    for (Node& node : body.nodes) {
      find_callees(node, functions);
      if (!node.runs.empty() && must_compile(node.bytes))
        compiled.insert(compiled.end(), node.runs.begin(), node.runs.end());
    }
  }
  for (std::vector<bool> is_seen(graph.bodies.size()); !compiled.empty();) {
    const int32_t index = compiled.back();
    compiled.pop_back();
    if (is_seen[index]) continue;
    is_seen[index] = true;
    graph.bodies[index].unwatchable = "XLA compiles them, and it takes no debug ops";
    for (const Node& node : graph.bodies[index].nodes)
      compiled.insert(compiled.end(), node.runs.begin(), node.runs.end());
  }
}

}  // namespace

bool learn_ops(graph::Graph& graph, std::span<const std::string_view> op_lists) {
  std::unordered_map<std::string_view, OpDef> ops;
  for (const std::string_view list : op_lists)
    wire::for_each(list, 1, [&](std::string_view op) { ops.try_emplace(payload_of(op, 1), op); });
  Functions functions;
  for (int32_t index = 0; index < std::ssize(graph.bodies); ++index) {
    const Body& body = graph.bodies[index];
    if (body.role != Body::kFunction) continue;
    ops.try_emplace(body.name, payload_of(body.bytes, 1));
    functions[body.name].push_back(index);
  }

  bool knows_all = true;
  int64_t unusual_outputs = 0;
  for (Body& body : graph.bodies) {
    for (Node& node : body.nodes) {
      if (node.is_known) continue;
      const auto op = ops.find(node.op);
      node.is_known = op != ops.end() && add_outputs(graph, body, node, op->second);
      unusual_outputs += std::max<int64_t>(std::ssize(node.outputs) - kUsualOutputs, 0);
      if (unusual_outputs > kMaxUnusualOutputs) {
        throw Error(fmt::format("the graph is past the limit of {} outputs beyond the first {} of each node",
                                kMaxUnusualOutputs, kUsualOutputs));
      }
      if (!node.is_known) node.outputs.clear();
      node.is_stateful = !node.is_known || op->second.is_stateful;
      knows_all = knows_all && node.is_known;
    }
    for (Node& node : body.nodes) {
      for (graph::Input& input : node.inputs) find_slot(body, input, node.name);
    }
    for (Body::Result& result : body.results) find_slot(body, result.source, result.name);
  }
  if (!functions.empty()) find_unwatchable(graph, functions);
  return knows_all;
}

}  // namespace whynan::tf
