#pragma once

#include <map>
#include <set>

#include "whynan/graph/graph.h"

// An ONNX model as a list of steps that can be run one at a time. All text points into the model.
namespace whynan::onnx {

// An initializer, or the tensor of a Constant node.
struct Stored {
  std::string_view tensor;  // the TensorProto
  int32_t type = 0;
  std::vector<int64_t> shape;
  // Where its elements lie as plain bytes, if they do: in `file`, or with none in the model.
  bool is_raw = false;
  std::string_view file;
  int64_t offset = 0;
  int64_t length = 0;  // 0 for as many as the shape needs
};

// The first element of a TensorProto, if it is a float and lies in the model.
std::optional<double> first_float_in(std::string_view tensor);
// The elements of a TensorProto of floats that lists them, as plain bytes.
std::string listed_floats_in(std::string_view tensor);

struct Plan;

struct Step {
  // The last is any node that the runtime must run whole.
  enum class Kind : uint8_t { kIf, kLoop, kScan, kCall, kNode };

  Kind kind = Kind::kNode;
  std::string_view name;  // its own, or that of its first output
  std::string_view op_type;
  std::string_view domain;
  std::vector<std::string_view> inputs;  // an omitted one is empty
  std::vector<std::string_view> outputs;
  std::vector<graph::Type> output_types;
  std::vector<std::string_view> captures;   // what its subgraphs read from outside
  std::vector<std::string_view> last_uses;  // the values that no later step of its plan needs
  // AttributeProtos by name. In a function, those that refer to the caller's are resolved.
  std::map<std::string_view, std::string_view> attributes;
  std::vector<Plan> bodies;   // for If, `then` and `else`
  std::string_view function;  // the FunctionProto that it stands in, if any

  [[nodiscard]] std::string_view attribute(std::string_view key) const;
  // The value of an attribute that is an integer or a list of them.
  [[nodiscard]] std::vector<int64_t> integers(std::string_view key) const;
  // The value of an attribute that is one float.
  [[nodiscard]] std::optional<double> number(std::string_view key) const;
  // What ConstantOfShape fills its output with, if that is infinite or NaN.
  [[nodiscard]] std::optional<double> non_finite_fill() const;
};

// A main graph, a subgraph, or a function as one node calls it.
struct Plan {
  std::vector<std::string_view> inputs;
  std::vector<int32_t> input_types;  // of their elements; 0 where none is declared
  std::vector<std::string_view> outputs;
  std::map<std::string_view, Stored> stored;
  std::vector<Step> steps;
};

struct Program {
  // Throws Error.
  explicit Program(std::string_view bytes);

  std::string_view model;
  std::set<std::string> data_files;
  Plan main;
};

}  // namespace whynan::onnx
