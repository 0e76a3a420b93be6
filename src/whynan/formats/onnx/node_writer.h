#pragma once

#include "whynan/formats/onnx/schema.h"

namespace whynan::onnx {

// Adds standard ops and outputs to a body.
class NodeWriter {
 public:
  struct Integer {
    std::string_view name;
    int64_t value;
    bool is_list = false;
  };

  explicit NodeWriter(graph::Body& body) : body_(body), out_(body.added_fields) {}

  void add(std::string_view op, std::initializer_list<std::string_view> inputs, std::string_view output,
           std::initializer_list<Integer> attributes = {});
  // Both are vectors, of int64 or of float.
  void add_constant(std::string_view output, const std::vector<int64_t>& values, int32_t type = kInt64);
  void add_output(std::string_view name, int64_t length, int32_t type);
  // A value of the main graph, whose type the runtime infers.
  void add_untyped_output(std::string_view name);

 private:
  graph::Body& body_;
  wire::Writer out_;
};

}  // namespace whynan::onnx
