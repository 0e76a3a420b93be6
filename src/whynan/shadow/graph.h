#pragma once

#include <unordered_set>
#include <vector>

#include "whynan/ops/op_rule.h"
#include "whynan/shadow/runtime.h"

namespace whynan::shadow {

struct Node;

// One output of a node.
struct Value {
  Node* node = nullptr;
  DType dtype = DType::kUnknown;  // in the program
  int64_t elements = 0;
  TensorPtr tensor;     // of a leaf, the program's own values; of any other, its shadow if that is cached
  int32_t readers = 0;  // the adapter's holds, and the nodes that read it and have no shadow yet
  size_t slot = 0;      // for Slice to work with

  [[nodiscard]] int64_t bytes() const { return elements * info(dtype).size; }
  [[nodiscard]] int64_t wide_bytes() const { return elements * info(wider_than(dtype)).size; }
};

// One run of an op. With no `operation` it is a leaf: a tensor that is taken to be exact.
struct Node {
  std::unique_ptr<Operation> operation;
  std::vector<Value*> inputs;
  std::vector<Value> outputs;
  const OpTraits* traits = nullptr;
  uint32_t site = 0;
  int64_t read_elements = 0;  // of the parts of its inputs that it reads
  uint64_t order = 0;
  uint64_t visit = 0;  // for Slice to work with
  int32_t references = 0;
  int32_t chain = 0;  // how many elementwise ops in a row end in it

  bool is_backward = false;
  bool is_exact = true;        // it only moves or widens exact values
  bool is_deliberate = false;  // it is meant for its own type, as a cast whose error the program measures
  bool is_evaluated = false;   // its shadow has been computed
  bool reads_weights = false;  // it starts a pass from values that an update has made
  // These pass from a node to those that read it.
  bool follows_gradient = false;  // until `reads_weights`
  bool follows_update = false;    // from `reads_weights` on
  bool follows_layer = false;
  bool follows_coarse = false;
  bool follows_coarse_state = false;  // such as a momentum or a counter, until a pass reads it

  [[nodiscard]] bool is_update() const { return follows_gradient && !is_backward; }
};

// The ops that have led to the values which the program still has. A node lives as long as a later node or
// an adapter's hold refers to it, so what led nowhere goes away by itself. No result of an op is kept: a
// replay makes them again from the leaves.
class Graph {
 public:
  Graph() = default;
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  // Each comes with one hold on every output.
  Value* add_leaf(TensorPtr tensor, DType dtype, int64_t elements);
  Node* add(Node node);
  void hold(Value* value);
  void release(Value* value);

  // The node's inputs need their cached shadows for it no longer.
  void note_evaluated(Node& node);
  void cache(Value& value, TensorPtr shadow);

  // What the nodes take, and the leaves that the program had let go of at the last `count_leaves`.
  [[nodiscard]] int64_t history_bytes() const { return node_bytes_ + leaf_bytes_; }
  [[nodiscard]] int64_t cached_bytes() const { return cached_bytes_; }
  void count_leaves();

 private:
  void drop_reader(Value& value);
  void drop_reference(Node* node);

  std::unordered_set<const Value*> large_leaves_;
  uint64_t nodes_made_ = 0;
  int64_t node_bytes_ = 0;  // with the small leaves
  int64_t leaf_bytes_ = 0;
  int64_t cached_bytes_ = 0;
};

}  // namespace whynan::shadow
