#include "whynan/shadow/graph.h"

#include <utility>

namespace whynan::shadow {
namespace {

// With the adapter's notes on it.
constexpr int64_t kBytesOfNode = 640;
// A smaller leaf is counted whether or not the program still uses it.
constexpr int64_t kLargeLeafBytes = 1 << 14;

bool is_large_leaf(const Node& node) { return !node.operation && node.outputs[0].bytes() >= kLargeLeafBytes; }

int64_t bytes_of(const Node& node) {
  return kBytesOfNode + (node.operation || is_large_leaf(node) ? 0 : node.outputs[0].bytes());
}

}  // namespace

Value* Graph::add_leaf(TensorPtr tensor, DType dtype, int64_t elements) {
  Node leaf;
  leaf.outputs.push_back({.dtype = dtype, .elements = elements, .tensor = std::move(tensor)});
  leaf.follows_coarse = is_coarse(dtype);
  return add(std::move(leaf))->outputs.data();
}

Node* Graph::add(Node made) {
  auto* node = new Node(std::move(made));
  node->order = ++nodes_made_;
  node_bytes_ += bytes_of(*node);
  if (is_large_leaf(*node)) large_leaves_.insert(node->outputs.data());
  for (Value* input : node->inputs) hold(input);
  for (Value& output : node->outputs) {
    output.node = node;
    hold(&output);
  }
  return node;
}

void Graph::hold(Value* value) {
  ++value->readers;
  ++value->node->references;
}

void Graph::release(Value* value) {
  drop_reader(*value);
  drop_reference(value->node);
}

void Graph::drop_reader(Value& value) {
  if (--value.readers > 0 || !value.node->operation || !value.tensor) return;
  cached_bytes_ -= value.wide_bytes();
  value.tensor.reset();
}

// A loop, since a chain of nodes may be longer than the stack is deep.
void Graph::drop_reference(Node* node) {
  if (--node->references > 0) return;
  for (std::vector<Node*> dead{node}; !dead.empty();) {
    const std::unique_ptr<Node> last(dead.back());
    dead.pop_back();
    note_evaluated(*last);
    for (Value* input : last->inputs) {
      if (--input->node->references == 0) dead.push_back(input->node);
    }
    node_bytes_ -= bytes_of(*last);
    if (is_large_leaf(*last)) large_leaves_.erase(last->outputs.data());
  }
}

void Graph::note_evaluated(Node& node) {
  if (std::exchange(node.is_evaluated, true)) return;
  for (Value* input : node.inputs) drop_reader(*input);
}

void Graph::cache(Value& value, TensorPtr shadow) {
  if (value.readers == 0 || value.tensor) return;
  value.tensor = std::move(shadow);
  cached_bytes_ += value.wide_bytes();
}

void Graph::count_leaves() {
  leaf_bytes_ = 0;
  for (const Value* leaf : large_leaves_) leaf_bytes_ += leaf->tensor->is_shared() ? 0 : leaf->bytes();
}

}  // namespace whynan::shadow
