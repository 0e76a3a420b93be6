#pragma once

#include <deque>
#include <unordered_map>
#include <unordered_set>

#include "whynan/trace/records.h"

namespace whynan::inspect {

using NodeId = int32_t;
inline constexpr NodeId kUnrecorded = -1;  // the source of a value that no recorded op made
inline constexpr int kControl = -1;        // the position of a control input

struct Edge {
  NodeId from = kUnrecorded;
  int slot = 0;
  NodeId to = 0;
  int position = 0;  // among the inputs of `to`. One position has several sources if runs differed.

  bool operator==(const Edge&) const = default;
};

// A node of a graph, or one eager op at one call stack, however often it ran.
struct Node {
  std::string name;
  std::string op;  // empty if only its name was recorded
  std::string device;
  const Stack* stack = nullptr;
  std::vector<Edge> inputs;
  std::vector<Edge> consumers;
};

enum class Direction : uint8_t { kInputs, kConsumers };

// One row of a tree of inputs or consumers.
struct Link {
  NodeId node = kUnrecorded;
  int slot = 0;  // of the tensor on the edge
  bool control = false;
  int depth = 1;
  bool repeated = false;  // another row has this node's branches
  bool cut = false;       // it has branches beyond the depth limit
};

class NodeGraph {
 public:
  // The node of that name, which is added if it is new.
  NodeId named(std::string_view name);
  // Always a new node: a name that is taken gains _1, _2 and so on.
  NodeId add(const std::string& name, std::string op, const Stack* stack);
  // An edge is kept once.
  void connect(const Edge& edge);

  Node& operator[](NodeId id) { return nodes_[id]; }
  const Node& operator[](NodeId id) const { return nodes_[id]; }
  [[nodiscard]] NodeId size() const { return static_cast<NodeId>(nodes_.size()); }

  // By its name, or by an end of it after a slash that no other has. Throws Error.
  [[nodiscard]] NodeId find(std::string_view name) const;
  // In the order of printing. A node's branches are given once, where it is nearest to `root`.
  [[nodiscard]] std::vector<Link> tree(NodeId root, Direction direction, int depth, bool control) const;

 private:
  struct EdgeHash {
    size_t operator()(const Edge& edge) const {
      return std::hash<std::string_view>()({reinterpret_cast<const char*>(&edge), sizeof edge});
    }
  };

  [[nodiscard]] std::vector<Link> neighbours(NodeId id, Direction direction, bool control) const;

  std::deque<Node> nodes_;  // never moved, since `ids_` borrows their names
  std::unordered_map<std::string_view, NodeId> ids_;
  std::unordered_map<std::string, int> suffixes_;
  std::unordered_set<Edge, EdgeHash> edges_;
};

}  // namespace whynan::inspect
