#pragma once

#include <map>
#include <set>

#include "liveness.h"
#include "site.h"

namespace whynan::tf_adapter {

// What the program says about an optimised graph.
struct Request {
  // For a node, the op types that the optimiser has dropped from before its first input, as they would run.
  using Dropped = std::map<int32_t, std::vector<std::string>>;

  std::vector<OpSite> sites;  // one for each node, and then for each dropped op
  std::string host;           // the start of the names of this process's devices
  // A session runs only what its fetches and targets need, and nothing that leads only to a fed node.
  std::set<std::string, std::less<>> ends;
  std::set<std::string, std::less<>> fed;
  Dropped dropped;
};

// The ops of one probe. They are in one frame and one branch, and on one device.
struct Segment {
  struct Step {
    int32_t node;
    bool has_run;  // if not, the op waits for the probe
  };

  std::vector<Step> steps;
  std::set<size_t> follows;  // other segments
  bool is_in_loop = false;
  bool is_closed = false;
};

// A probe follows those of its inputs. Where a value leaves its frame or branch no edge can say so, and the
// graph itself waits.
struct Segments {
  std::vector<Segment> all;
  std::vector<int32_t> segment_of;        // for each node, or -1
  std::vector<std::set<size_t>> awaited;  // for each node, the segments that it waits for
  std::vector<std::set<size_t>> pending;  // for each node, those that whoever takes its result must follow
};

// Also completes the sites with what only the graph's edges tell.
Segments divide_into_segments(const graph::Body& body, Request& request);

graph::Type type_of(const graph::Body& body, const graph::Input& input);
inline bool is_float(const graph::Type& type) {
  return type.kind == graph::Type::kNumber && is_inexact(type.dtype);
}

}  // namespace whynan::tf_adapter
