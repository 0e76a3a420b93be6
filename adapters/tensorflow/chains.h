#pragma once

#include <span>
#include <string>
#include <string_view>

namespace whynan::tf_adapter {

// TensorFlow fuses a chain of functions of one operand into one node, in which an overflow can be born and
// absorbed. This gives the GraphDef with a node for each function again, or nothing if it has no such chain.
std::string with_chains_apart(std::string_view graph_def);

// Adds a node to a GraphDef, with the device and the type of the NodeDef `like`.
void write_unary_op(std::string_view name, std::string_view op, std::span<const std::string> inputs,
                    std::string_view like, std::string& graph_def);

}  // namespace whynan::tf_adapter
