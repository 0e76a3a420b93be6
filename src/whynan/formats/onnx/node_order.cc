#include "whynan/formats/onnx/node_order.h"

#include <queue>
#include <unordered_map>
#include <unordered_set>

#include "whynan/formats/onnx/schema.h"

namespace whynan::onnx {
namespace {

using graph::Body;
using graph::Node;

std::vector<std::string_view> reads_of(const graph::Graph& graph, const Node& node) {
  std::vector<std::string_view> names = captures_of(graph, node);
  for (const graph::Input& input : node.inputs) names.push_back(input.text);
  std::erase(names, "");
  return names;
}

void sort_body(const graph::Graph& graph, Body& body) {
  std::unordered_map<std::string_view, size_t> producers;
  for (size_t index = 0; index < body.nodes.size(); ++index) {
    for (const graph::Output& output : body.nodes[index].outputs) producers[output.name] = index;
  }
  std::vector<std::vector<size_t>> readers(body.nodes.size());
  std::vector<size_t> awaited(body.nodes.size());
  std::priority_queue<size_t, std::vector<size_t>, std::greater<>> ready;
  for (size_t index = 0; index < body.nodes.size(); ++index) {
    for (const std::string_view name : reads_of(graph, body.nodes[index])) {
      const auto producer = producers.find(name);
      if (producer == producers.end()) continue;
      readers[producer->second].push_back(index);
      ++awaited[index];
    }
    if (awaited[index] == 0) ready.push(index);
  }
  std::vector<Node> sorted;
  sorted.reserve(body.nodes.size());
  while (!ready.empty()) {
    const size_t index = ready.top();
    ready.pop();
    sorted.push_back(std::move(body.nodes[index]));
    for (const size_t reader : readers[index]) {
      if (--awaited[reader] == 0) ready.push(reader);
    }
  }
  if (sorted.size() != body.nodes.size()) throw Error("the graph has a cycle");
  body.nodes = std::move(sorted);
}

}  // namespace

std::vector<std::string_view> initializer_names(const Body& body) {
  std::vector<std::string_view> names;
  if (body.role == Body::kFunction) return names;
  wire::for_each(body.bytes, kGraphInitializers,
                 [&](std::string_view tensor) { names.push_back(wire::payload_of(tensor, 8)); });
  return names;
}

std::vector<std::string_view> input_names(const Body& body) {
  std::vector<std::string_view> names;
  wire::for_each(body.bytes, fields_of(body).inputs,
                 [&](std::string_view input) { names.push_back(name_of_value(body, input)); });
  return names;
}

std::vector<std::string_view> captures_of(const graph::Graph& graph, const Node& node) {
  std::vector<std::string_view> captures;
  for (const int32_t index : node.runs) {
    const Body& body = graph.bodies[index];
    if (body.role == Body::kFunction) continue;
    std::unordered_set<std::string_view> known(captures.begin(), captures.end());
    for (const std::string_view name : input_names(body)) known.insert(name);
    for (const std::string_view name : initializer_names(body)) known.insert(name);
    for (const Node& inner : body.nodes) {
      for (const graph::Output& output : inner.outputs) known.insert(output.name);
    }
    const auto note = [&](std::string_view name) {
      if (known.insert(name).second) captures.push_back(name);
    };
    for (const Node& inner : body.nodes) {
      for (const std::string_view name : reads_of(graph, inner)) note(name);
    }
    for (const Body::Result& result : body.results) note(result.name);
  }
  return captures;
}

void sort_nodes(graph::Graph& graph) {
  for (Body& body : graph.bodies) sort_body(graph, body);
}

}  // namespace whynan::onnx
