#include "whynan/formats/onnx/node_writer.h"

namespace whynan::onnx {
namespace {

using wire::put;
using wire::Writer;

// AttributeProto.type, and its values
constexpr uint32_t kTypeField = 20;
constexpr int32_t kIntAttribute = 2;
constexpr int32_t kTensorAttribute = 4;
constexpr int32_t kIntsAttribute = 7;

}  // namespace

void NodeWriter::add(std::string_view op, std::initializer_list<std::string_view> inputs,
                     std::string_view output, std::initializer_list<Integer> attributes) {
  Writer node(out_, fields_of(body_).nodes);
  for (const std::string_view input : inputs) put(node, 1, input);
  put(node, 2, output);
  put(node, 4, op);
  for (const Integer& integer : attributes) {
    Writer attribute(node, kNodeAttributes);
    put(attribute, 1, integer.name);
    attribute.add_int64(integer.is_list ? 8 : 3, integer.value);
    attribute.add_enum(kTypeField, integer.is_list ? kIntsAttribute : kIntAttribute);
  }
}

void NodeWriter::add_constant(std::string_view output, const std::vector<int64_t>& values, int32_t type) {
  Writer node(out_, fields_of(body_).nodes);
  put(node, 2, output);
  put(node, 4, "Constant");
  Writer attribute(node, kNodeAttributes);
  put(attribute, 1, "value");
  attribute.add_enum(kTypeField, kTensorAttribute);
  Writer tensor(attribute, 5);
  tensor.add_int64(1, std::ssize(values));
  tensor.add_enum(2, type);
  if (type == kInt64) return tensor.add_packed_int64(7, values.begin(), values.end());
  const std::vector<float> floats(values.begin(), values.end());
  tensor.add_packed_float(4, floats.begin(), floats.end());
}

void NodeWriter::add_untyped_output(std::string_view name) {
  Writer value(out_, fields_of(body_).outputs);
  put(value, 1, name);
}

void NodeWriter::add_output(std::string_view name, int64_t length, int32_t type) {
  if (body_.role == graph::Body::kFunction) return put(out_, fields_of(body_).outputs, name);
  Writer value(out_, fields_of(body_).outputs);
  put(value, 1, name);
  Writer declared(value, 2);
  Writer tensor(declared, 1);
  tensor.add_enum(1, type);
  Writer shape(tensor, 2);
  Writer(shape, 1).add_int64(1, length);
}

}  // namespace whynan::onnx
