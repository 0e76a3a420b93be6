#include "whynan/formats/onnx/probed_model.h"

#include <fmt/core.h>

#include "whynan/formats/onnx/lifted_outputs.h"
#include "whynan/formats/onnx/node_writer.h"
#include "whynan/formats/onnx/onnx.h"

namespace whynan::onnx {
namespace {

using graph::Body;

constexpr int64_t kLeastOpset = 7;
constexpr std::string_view kSuffix = "/_whynan/probe";
constexpr std::string_view kSized = "_sized";  // the end of a label

class Measures final : public LiftedOutputs {
 public:
  Measures(graph::Graph& graph, std::span<const Measure> measures)
      : LiftedOutputs(graph, {kSuffix, kFloat, 1}) {
    // Each call of a function asks for its own, and the function is written once.
    for (const Measure& measure : measures)
      wanted_.try_emplace(measure.use.data(), measure).first->second.is_sized |= measure.is_sized;
  }

  [[nodiscard]] bool are_all_added() const { return added_ == wanted_.size(); }

 private:
  bool enter(Body& body) override {
    in_function_ = in_function_ || body.role == Body::kFunction;
    return body.opset >= kLeastOpset && body.role != Body::kOther;
  }

  void measure(Body& body, const graph::Node& node, Labels& labels) override {
    for (const graph::Input& input : node.inputs) {
      const auto found = input.text.empty() ? wanted_.end() : wanted_.find(input.text.data());
      if (found == wanted_.end()) continue;
      const std::string& flat = flat_shape(body);
      const std::string& label =
          labels.emplace_back(fmt::format("{}{}{}", kSuffix, ++added_, found->second.is_sized ? kSized : ""));
      NodeWriter out(body);
      // The CPU provider drops this cast with its own, and so shows the float32 that it computes with. A
      // function may be called with any type.
      const bool is_cast = !found->second.is_float32 || in_function_;
      const std::string wide = is_cast ? label + "_wide" : std::string(input.text);
      if (is_cast) out.add("Cast", {input.text}, wide, {{"to", kFloat}});
      out.add("Reshape", {wide, flat}, label + "_flat");
      // Unlike ReduceMax, it keeps a NaN and takes an empty tensor.
      out.add("ReduceL2", {label + "_flat"}, name_of(label));
    }
  }

  std::map<const char*, Measure> wanted_;
  size_t added_ = 0;
  bool in_function_ = false;  // or after one
};

enum class Message : uint8_t { kModel, kFunction, kGraph, kNode, kAttribute, kTensor, kEntry };

// The message in that field, if it can lead to a tensor's location.
std::optional<Message> inside(Message outer, uint32_t label) {
  using enum Message;
  static const std::map<std::pair<Message, uint32_t>, Message> fields = {
      {{kModel, wire::bytes(kModelGraph)}, kGraph},
      {{kModel, wire::bytes(kModelFunctions)}, kFunction},
      {{kFunction, wire::bytes(7)}, kNode},
      {{kGraph, wire::bytes(1)}, kNode},
      {{kGraph, wire::bytes(kGraphInitializers)}, kTensor},
      {{kNode, wire::bytes(kNodeAttributes)}, kAttribute},
      {{kAttribute, wire::bytes(5)}, kTensor},
      {{kAttribute, wire::bytes(kAttributeGraph)}, kGraph},
      {{kTensor, wire::bytes(13)}, kEntry}};
  const auto found = fields.find({outer, label});
  return found != fields.end() ? std::optional(found->second) : std::nullopt;
}

void relocate(std::string_view message, Message kind,
              const std::map<std::string, std::string, std::less<>>& locations, Pieces& out) {
  if (kind == Message::kEntry && wire::payload_of(message, 1) == "location") {
    if (const auto found = locations.find(wire::payload_of(message, 2)); found != locations.end()) {
      wire::add_text(out, 1, "location");
      return wire::add_text(out, 2, found->second);
    }
  }
  wire::for_each_field(message, [&](const wire::Field& field) {
    const std::optional<Message> inner = inside(kind, field.label);
    if (!inner) return out.borrow(field.whole);
    Pieces rewritten;
    relocate(field.payload, *inner, locations, rewritten);
    wire::add_nested(out, field.label >> 3U, rewritten);
  });
}

}  // namespace

AddedOutputs write_probed_model(std::string_view model, std::span<const std::string> outputs,
                                std::span<const Measure> measures,
                                const std::function<void(const Pieces&)>& write) {
  std::set<std::string> data_files;
  graph::Graph graph = read_model(model, data_files, true);
  AddedOutputs added{.names = {outputs.begin(), outputs.end()}};
  for (const std::string& name : outputs) NodeWriter(graph.bodies[0]).add_untyped_output(name);
  Measures lifter(graph, measures);
  for (const std::string& label : lifter.add()) {
    added.names.push_back(lifter.name_of(label));
    if (label.ends_with(kSized)) added.sized.push_back(added.names.back());
  }
  added.has_every_measure = lifter.are_all_added();
  Pieces out;
  write_model(model, graph, out);
  write(out);
  return added;
}

std::string relocated(std::string_view model,
                      const std::map<std::string, std::string, std::less<>>& locations) {
  Pieces out;
  relocate(model, Message::kModel, locations, out);
  return out.joined();
}

}  // namespace whynan::onnx
