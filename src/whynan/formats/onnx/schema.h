#pragma once

#include "whynan/formats/model/fields.h"
#include "whynan/graph/graph.h"

// The field numbers of onnx.proto that more than one file needs.
namespace whynan::onnx {

inline constexpr uint32_t kModelGraph = 7;
inline constexpr uint32_t kModelFunctions = 25;
inline constexpr uint32_t kNodeAttributes = 5;
inline constexpr uint32_t kAttributeGraph = 6;
inline constexpr uint32_t kAttributeGraphs = 11;
inline constexpr uint32_t kGraphInitializers = 5;
inline constexpr uint32_t kGraphSparseInitializers = 15;

// A function has the same parts as a graph under other numbers, and its inputs and outputs are bare names.
struct BodyFields {
  uint32_t nodes, inputs, outputs, value_infos;
};
inline BodyFields fields_of(const graph::Body& body) {
  return body.role == graph::Body::kFunction ? BodyFields{7, 4, 5, 12} : BodyFields{1, 11, 12, 13};
}
inline std::string_view name_of_value(const graph::Body& body, std::string_view payload) {
  return body.role == graph::Body::kFunction ? payload : wire::payload_of(payload, 1);
}

// The AttributeProto, or nothing.
inline std::string_view attribute_of(const graph::Node& node, std::string_view name) {
  std::string_view found;
  wire::for_each(node.bytes, kNodeAttributes, [&](std::string_view attribute) {
    if (wire::payload_of(attribute, 1) == name) found = attribute;
  });
  return found;
}

// TensorProto.DataType
inline constexpr int32_t kFloat = 1;
inline constexpr int32_t kInt64 = 7;
inline constexpr int32_t kDouble = 11;

}  // namespace whynan::onnx
