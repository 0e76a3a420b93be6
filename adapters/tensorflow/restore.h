#pragma once

#include "segments.h"

// TensorFlow runs argmax(log(x)) as argmax(x), so that no value shows that the logarithm had none. Such ops
// are put back for the probes to read. The argmax itself keeps the operand that TensorFlow gave it.
namespace whynan::tf_adapter {

// The GraphDef with those ops after its own nodes.
std::string with_dropped_ops(std::string_view graph_def, const graph::Body& body,
                             const Request::Dropped& dropped);

// Each takes the body of that GraphDef, and the number of nodes that it had before.
void read_restored_ops(graph::Body& body, size_t own_nodes, const Request::Dropped& dropped);
void bypass_restored_ops(graph::Body& body, size_t own_nodes, const Request::Dropped& dropped);

}  // namespace whynan::tf_adapter
