#pragma once

#include <map>
#include <set>

#include "whynan/formats/import/dataflow.h"

namespace whynan::tfdbg {

// Finds the results of a session's runs that a v1 dump has no record of, because a gate was shut or a watch
// list left them out. The results are what a run fetches, and what it writes to variables.
class RunResults {
 public:
  // The graph has a debug op on this output.
  void watch(Edge output) { watched_.insert(output); }
  void add_control_input(const Node& node, Node& input) { control_inputs_[&node].insert(&input); }

  // As a run begins.
  void fetch(Edge output);
  void target(Node& node) { targets_.insert(&node); }

  // Once the whole dump has been read.
  void add_gaps(DumpJournal& journal) const;

 private:
  struct Fetches {
    uint64_t count = 0;
    uint64_t records = 0;  // when it was last fetched
    // Runs in a row with no record. One may have failed, as at the end of a data set, but not the first.
    int misses = 1;
    bool was_shut = false;

    void settle(uint64_t records_now);
  };

  [[nodiscard]] bool is_unchecked(Edge result, bool has_run) const;
  [[nodiscard]] std::vector<Node*> writers() const;

  std::set<Edge> watched_;
  std::map<const Node*, std::set<Node*>> control_inputs_;
  std::map<Edge, Fetches> fetches_;
  std::set<Node*> targets_;
};

}  // namespace whynan::tfdbg
