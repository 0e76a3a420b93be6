#pragma once

#include <deque>
#include <set>
#include <unordered_map>

#include "whynan/formats/import/dump_journal.h"
#include "whynan/formats/import/frames.h"

namespace whynan::tfdbg {

struct Node;

struct DumpedFunction {
  std::string name;
  DumpedFunction* outer = nullptr;  // null for the graph that a session runs
  bool traces_all_floats = false;   // as a rule: it may have a filter
  bool prepares_data = false;       // it belongs to a data set, and runs whenever that suits it
  std::unordered_map<std::string_view, Node*> nodes;
};

struct Edge {
  Node* node = nullptr;
  size_t slot = 0;

  bool operator==(const Edge&) const = default;
  bool operator<(const Edge& other) const {
    return std::pair(node, slot) < std::pair(other.node, other.slot);
  }
};

struct Node {
  struct Slot {
    SummarisedValue value;       // the latest
    uint64_t sequence = 0;       // of its record; 0 for none
    bool mutes_healthy = false;  // no record means that it was finite
    bool fetched = false;
    bool retired = false;
    std::vector<Edge> users;  // each with the index of its input
  };

  std::string name;
  const TfOp* op = nullptr;  // null if the dump lacks the graph
  DumpedFunction* graph = nullptr;
  bool is_gradient = false;
  FrameList frames;
  std::vector<Edge> inputs;
  std::vector<Slot> outputs;
  uint64_t last_run = 0;
  // Made on first need.
  uint32_t stack = 0;
  uint32_t site = 0;
  size_t* skipped_slots = nullptr;  // by all nodes of the dump

  // Throws Error for an absurd slot.
  Slot& output(size_t slot);
};

// Follows values through the graphs of a dump, in the order in which they were recorded. Between records it
// infers from the wiring, for many ops leave none.
class Dataflow {
 public:
  Dataflow(DumpJournal& journal, const Frames& frames) : journal_(journal), frames_(frames) {}

  // The node of that name, made if it is new.
  Node& node(DumpedFunction& graph, std::string_view name);
  void define(Node& node, const TfOp& op, FrameList frames);
  // Throws Error for an absurd slot.
  void connect(Node& from, size_t slot, Node& to);

  void record(Node& node, size_t slot, const Observation& observation);

  // A call from eager code begins, with arguments of these origins.
  void begin_call(const Origins& arguments) { arguments_ = arguments; }
  // The origins that its results may have.
  Origins end_call();
  // A session's run, or the dump, is over: what no op went on to use was a result. So was what a call
  // returned, if the dump ends inside one.
  void end_run(bool inside_call = false);

 private:
  uint32_t stack_of(Node& node);
  uint32_t site_of(Node& node);
  Node* forward_op_of(Node& gradient, const std::string& op);
  Inflow inflow_of(Node& user, size_t input, uint64_t previous_run);
  Inflow own_inflow(Node& node);
  void follow(Node& node, Node::Slot& output, const Observation& observation, uint64_t previous_run);
  void judge_users(Node& node, size_t slot);
  void retire(Edge output);
  [[nodiscard]] Origins from_other_graphs() const;

  DumpJournal& journal_;
  const Frames& frames_;
  std::deque<Node> nodes_;
  size_t skipped_slots_ = 0;
  uint64_t run_start_ = 0;
  bool has_session_ = false;
  bool ran_gradients_ = false;  // in the current call
  Origins arguments_;
  Origins handed_over_;  // to or from a call, a loop or a list
  Origins recent_;  // anywhere in the current call, since a gradient's graph may take any value of another
  std::set<Edge> bad_outputs_;  // and not only masks
};

}  // namespace whynan::tfdbg
