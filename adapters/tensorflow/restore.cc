#include "restore.h"

#include "chains.h"

namespace whynan::tf_adapter {

std::string with_dropped_ops(std::string_view graph_def, const graph::Body& body,
                             const Request::Dropped& dropped) {
  std::string restored(graph_def);
  for (const auto& [index, ops] : dropped) {
    const graph::Node& reader = body.nodes.at(index);
    std::string input(reader.inputs.at(0).text);
    for (size_t count = 0; const std::string& op : ops) {
      std::string name = std::string(reader.name).append(graph::kMark).append(std::to_string(count++));
      write_unary_op(name, op, {&input, 1}, reader.bytes, restored);
      input = std::move(name);
    }
  }
  return restored;
}

void read_restored_ops(graph::Body& body, size_t own_nodes, const Request::Dropped& dropped) {
  for (size_t end = own_nodes; const auto& [index, ops] : dropped) {
    end += ops.size();
    body.nodes[index].inputs[0] = {body.nodes[end - 1].name, static_cast<int32_t>(end - 1)};
  }
}

void bypass_restored_ops(graph::Body& body, size_t own_nodes, const Request::Dropped& dropped) {
  for (size_t first = own_nodes; const auto& [index, ops] : dropped) {
    body.nodes[index].inputs[0] = body.nodes[first].inputs[0];
    body.nodes[index].is_edited = true;
    first += ops.size();
  }
}

}  // namespace whynan::tf_adapter
