#include "whynan/formats/onnx/program.h"

#include <charconv>
#include <cmath>
#include <unordered_set>

#include "whynan/formats/onnx/node_order.h"
#include "whynan/formats/onnx/onnx.h"
#include "whynan/formats/onnx/schema.h"

namespace whynan::onnx {
namespace {

using graph::Body;
using graph::Node;
using wire::payload_of;
using Attributes = std::map<std::string_view, std::string_view>;

constexpr size_t kMaxSteps = 1 << 22;  // with each call of a function counted
constexpr int kMaxProgramDepth = 256;
constexpr uint32_t kRawData = 9;
constexpr uint32_t kReferredName = 21;
constexpr uint32_t kFunctionDefaults = 11;

std::vector<int64_t> integers_in(std::string_view message, uint32_t field) {
  std::vector<int64_t> values;
  wire::read(message, [&](uint32_t label, wire::Reader& in) {
    if (label == wire::varint(field) || label == wire::bytes(field)) wire::read_integers(in, values);
  });
  return values;
}

int32_t declared_element_type(std::string_view value_info) {
  const std::string_view tensor_type = payload_of(payload_of(value_info, 2), 1);
  return static_cast<int32_t>(wire::number_of(tensor_type, 1).value_or(0));
}

// Goes backwards, so the first mention that it meets is the last one.
void find_last_uses(Plan& plan) {
  std::unordered_set<std::string_view> needed(plan.outputs.begin(), plan.outputs.end());
  for (auto step = plan.steps.rbegin(); step != plan.steps.rend(); ++step) {
    for (const auto* names : {&step->inputs, &step->captures, &step->outputs}) {
      for (const std::string_view name : *names) {
        if (needed.insert(name).second) step->last_uses.push_back(name);
      }
    }
  }
}

// Each call gets a plan of its own. This counts their steps, and so refuses too many before they take memory.
void count_steps(const graph::Graph& graph, const Body& body, int depth, size_t& steps) {
  if (depth > kMaxProgramDepth) throw Error("functions call each other too deeply");
  steps += 1 + body.nodes.size();
  if (steps > kMaxSteps) throw Error("functions call each other too often");
  for (const Node& node : body.nodes) {
    for (const int32_t inner : node.runs) count_steps(graph, graph.bodies[inner], depth + 1, steps);
  }
}

class Planner {
 public:
  Planner(const graph::Graph& graph, std::string_view model) : graph_(graph), model_(model) {}

  struct Caller {
    std::string_view function;
    Attributes attributes;
  };

  Plan plan(const Body& body, const Caller& caller) {
    Plan plan{.inputs = input_names(body)};
    for (const Body::Result& result : body.results) plan.outputs.push_back(result.name);
    if (body.role != Body::kFunction) {
      wire::for_each(body.bytes, fields_of(body).inputs, [&](std::string_view input) {
        plan.input_types.push_back(declared_element_type(input));
      });
      wire::for_each(body.bytes, kGraphInitializers,
                     [&](std::string_view tensor) { plan.stored[payload_of(tensor, 8)] = stored(tensor); });
    }
    plan.input_types.resize(plan.inputs.size());
    for (const Node& node : body.nodes) {
      Step next = step(node, body, caller);
      const std::string_view tensor = payload_of(next.attribute("value"), 5);
      if (node.op == "Constant" && !tensor.empty() && next.outputs.size() == 1) {
        plan.stored[next.outputs[0]] = stored(tensor);
      } else {
        plan.steps.push_back(std::move(next));
      }
    }
    find_last_uses(plan);
    return plan;
  }

 private:
  [[nodiscard]] Stored stored(std::string_view tensor) const {
    Stored found{tensor, static_cast<int32_t>(wire::number_of(tensor, 2).value_or(0)),
                 integers_in(tensor, 1)};
    if (const std::string_view raw = payload_of(tensor, kRawData); !raw.empty()) {
      found.is_raw = true;
      found.offset = raw.data() - model_.data();
      found.length = std::ssize(raw);
      return found;
    }
    wire::for_each(tensor, 13, [&](std::string_view entry) {
      const std::string_view key = payload_of(entry, 1);
      const std::string_view text = payload_of(entry, 2);
      if (key == "location") found.file = text;
      if (key == "offset" || key == "length")
        std::from_chars(text.data(), text.data() + text.size(),
                        key == "offset" ? found.offset : found.length);
    });
    found.is_raw = !found.file.empty();
    return found;
  }

  Step step(const Node& node, const Body& body, const Caller& caller) {
    Step step{.name = node.name,
              .op_type = node.op,
              .domain = payload_of(node.bytes, 7),
              .captures = captures_of(graph_, node),
              .function = caller.function};
    for (const graph::Input& input : node.inputs) step.inputs.push_back(input.text);
    for (const graph::Output& output : node.outputs) {
      step.outputs.push_back(output.name);
      step.output_types.push_back(output.type);
    }
    wire::for_each(node.bytes, kNodeAttributes, [&](std::string_view attribute) {
      const std::string_view referred = payload_of(attribute, kReferredName);
      if (referred.empty()) {
        step.attributes[payload_of(attribute, 1)] = attribute;
      } else if (const auto given = caller.attributes.find(referred); given != caller.attributes.end()) {
        step.attributes[payload_of(attribute, 1)] = given->second;
      }
    });
    if (!node.runs.empty()) add_bodies(step, node, body.opset, caller);
    return step;
  }

  void add_bodies(Step& step, const Node& node, int64_t opset, const Caller& caller) {
    if (const Body& callee = graph_.bodies[node.runs.back()]; callee.role == Body::kFunction) {
      Caller call{callee.bytes, step.attributes};
      wire::for_each(callee.bytes, kFunctionDefaults, [&](std::string_view attribute) {
        call.attributes.try_emplace(payload_of(attribute, 1), attribute);
      });
      step.kind = Step::Kind::kCall;
      step.bodies.push_back(plan(callee, call));
      return;
    }
    for (const int32_t index : node.runs) {
      const Body& inner = graph_.bodies[index];
      step.bodies.insert(inner.name == "then_branch" ? step.bodies.begin() : step.bodies.end(),
                         plan(inner, caller));
    }
    if (node.op == "If") step.kind = Step::Kind::kIf;
    if (node.op == "Loop") step.kind = Step::Kind::kLoop;
    // The Scan of opset 8 has a batch axis and lengths.
    if (node.op == "Scan" && opset != 8) step.kind = Step::Kind::kScan;
  }

  const graph::Graph& graph_;
  std::string_view model_;
};

}  // namespace

std::string_view Step::attribute(std::string_view key) const {
  const auto found = attributes.find(key);
  return found != attributes.end() ? found->second : std::string_view();
}

std::vector<int64_t> Step::integers(std::string_view key) const {
  const std::optional<int64_t> single = wire::number_of(attribute(key), 3);
  return single ? std::vector{*single} : integers_in(attribute(key), 8);
}

std::optional<double> Step::number(std::string_view key) const {
  std::optional<double> found;
  wire::read(attribute(key), [&](uint32_t label, wire::Reader& in) {
    if (label == wire::fixed32(2)) found = in.get_float();
  });
  return found;
}

std::optional<double> Step::non_finite_fill() const {
  if (op_type != "ConstantOfShape") return std::nullopt;
  const double value = first_float_in(payload_of(attribute("value"), 5)).value_or(0);
  return std::isfinite(value) ? std::nullopt : std::optional(value);
}

std::optional<double> first_float_in(std::string_view tensor) {
  const DType dtype = dtype_of(wire::number_of(tensor, 2).value_or(0));
  if (!is_inexact(dtype)) return std::nullopt;
  std::string_view element = payload_of(tensor, kRawData);
  if (element.empty()) element = payload_of(tensor, dtype == DType::kFloat64 ? 10 : 4);
  // Narrow floats are listed as integers, by their bits.
  const std::vector<int64_t> bits = integers_in(tensor, 5);
  if (!bits.empty()) element = {reinterpret_cast<const char*>(bits.data()), sizeof(int64_t)};
  if (std::ssize(element) < info(dtype).size) return std::nullopt;
  return load_element(dtype, element.data());
}

std::string listed_floats_in(std::string_view tensor) {
  const DType dtype = dtype_of(wire::number_of(tensor, 2).value_or(0));
  std::string elements;
  wire::for_each(tensor, dtype == DType::kFloat64 ? 10 : 4, [&](std::string_view part) { elements += part; });
  const size_t size = std::min<size_t>(info(dtype).size, sizeof(int64_t));
  for (const int64_t bits : integers_in(tensor, 5))
    elements.append(reinterpret_cast<const char*>(&bits), size);
  return elements;
}

Program::Program(std::string_view bytes) : model(bytes) {
  graph::Graph graph = read_model(model, data_files, true);
  sort_nodes(graph);
  size_t steps = 0;
  count_steps(graph, graph.bodies[0], 0, steps);
  infer_types(graph);
  main = Planner(graph, model).plan(graph.bodies[0], {});
}

}  // namespace whynan::onnx
