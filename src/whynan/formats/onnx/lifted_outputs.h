#pragma once

#include "whynan/formats/onnx/schema.h"

namespace whynan::onnx {

// Measures tensors wherever they lie, and brings each measure out of its branch, loop or function as an
// output of the main graph. Measures add up: a loop gives their sum, and a branch that is not taken zeros.
class LiftedOutputs {
 public:
  // Of the measures that one body holds: each one's name, less the suffix.
  using Labels = std::vector<std::string>;

  // Every measure is a vector of this type and length.
  struct Form {
    std::string_view suffix;
    int32_t type = kInt64;
    int64_t length = 1;
  };

  LiftedOutputs(graph::Graph& graph, Form form) : graph_(graph), form_(form), labels_(graph.bodies.size()) {}
  LiftedOutputs(const LiftedOutputs&) = delete;
  LiftedOutputs& operator=(const LiftedOutputs&) = delete;
  virtual ~LiftedOutputs() = default;

  // Returns the labels of the main graph's new outputs. Throws Error.
  const Labels& add() { return export_all(0); }
  [[nodiscard]] std::string name_of(std::string_view label) const {
    return std::string(label).append(form_.suffix);
  }

 protected:
  // False leaves the body out, with all that it runs.
  virtual bool enter(graph::Body& body) = 0;
  // Adds the nodes that measure what this one takes or gives, and their labels.
  virtual void measure(graph::Body& body, const graph::Node& node, Labels& labels) = 0;
  // The name of the shape [-1] in that body, to which it is added on first use.
  const std::string& flat_shape(graph::Body& body);

 private:
  const Labels& export_all(int32_t index);
  Labels watch(int32_t index);
  std::string lifted(const graph::Node& node, std::string_view label, size_t copies = 1);
  void lift(graph::Body& body, graph::Node& node, Labels& labels);
  void lift_branches(const graph::Node& node, Labels& labels);

  graph::Graph& graph_;
  Form form_;
  std::vector<std::optional<Labels>> labels_;
  std::vector<std::string> flat_shapes_ = std::vector<std::string>(labels_.size());
  std::vector<int32_t> open_;
  size_t lifted_bytes_ = 0;
};

}  // namespace whynan::onnx
