#pragma once

#include <deque>

#include "whynan/graph/selection.h"

namespace whynan::graph {

// What both ways of instrumenting do to one body.
class DebugNodes {
 public:
  DebugNodes(Graph& graph, Body& body, Selection& selection)
      : graph_(graph), body_(body), selection_(selection), consumers_(body) {}

  [[nodiscard]] const Consumers& consumers() const { return consumers_; }
  // How an input of this body names the output.
  std::string_view reference(const Node& node, int32_t slot);

  // Adds the watch's ops for an output, each reading `input`, and returns the control inputs that wait for
  // them. The i-th is named `prefix`, i, "_" and its op.
  std::vector<Input> add_ops(const Watch& watch, const Node& node, int32_t slot, std::string_view input,
                             std::string_view prefix, bool is_for_import);
  Node& add(std::string_view name, std::string_view op, std::string_view input, Attribute::Value type);
  void wait_for(int32_t consumer, const std::vector<Input>& controls);

  // Puts the added nodes in the body.
  void finish();

 private:
  const std::vector<Attribute>& attributes_of(const DebugOp& op, const Watch& watch);

  Graph& graph_;
  Body& body_;
  Selection& selection_;
  Consumers consumers_;
  std::deque<Node> added_;
  std::map<const DebugOp*, std::vector<Attribute>> shared_;
};

std::span<const std::string_view> keep_texts(Graph& graph, const std::vector<std::string>& texts);

}  // namespace whynan::graph
