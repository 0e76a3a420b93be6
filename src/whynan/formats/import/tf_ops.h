#pragma once

#include <string>

#include "whynan/ops/op_rule.h"

namespace whynan::tfdbg {

// What one of TensorFlow's op types means for the flow of values.
struct TfOp {
  enum Kind : uint8_t {
    kComputes,
    kForwards,    // Identity and its like
    kBranches,    // Switch and Merge, whose consumers may never run
    kEntersLoop,  // dumped with no regard for the order of its consumers
    kConstant,
    kFeeds,  // its value comes from outside the graph
    kReadsVariable,
    kAssigns,
    kUpdates,    // as an optimizer does
    kCalls,      // its value comes from other graphs
    kStores,     // in a list or a stack, for later
    kDescribes,  // it reads no value, or gives only booleans and sizes
    kAsserts,    // it fails on a non-finite value
  };

  std::string name;  // the neutral one
  OpTraits traits;
  Kind kind = kComputes;

  // Whether that input is of floats wherever the output is.
  [[nodiscard]] bool takes_floats_at(size_t input) const;
};

TfOp tf_op(std::string_view type);

}  // namespace whynan::tfdbg
