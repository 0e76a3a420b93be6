#include "whynan/graph/debug_nodes.h"

#include <algorithm>
#include <limits>

#include "whynan/base/error.h"

namespace whynan::graph {
namespace {

// A dump has a folder for each device.
std::string_view whole_device_name(Graph& graph, std::string_view device) {
  if (device.starts_with("/device:")) return graph.keep({"/job:localhost/replica:0/task:0", device});
  const bool is_whole = device.starts_with("/job:") && device.find("/device:") != std::string_view::npos;
  return is_whole ? device : "/job:localhost/replica:0/task:0/device:CPU:0";
}

// By the kernels that TensorFlow has.
bool takes(std::string_view op, const Type& type) {
  if (op == "DebugIdentity" || op == "DebugIdentityV3") return true;
  const DTypeInfo& number = info(type.dtype);
  if (type.kind != Type::kNumber || number.kind == DTypeKind::kComplex) return false;
  if (number.kind == DTypeKind::kFloat) return number.size >= (op == "DebugNanCount" ? 2 : 4);
  return number.kind != DTypeKind::kBool || op == "DebugNumericSummary";
}

// A later one of the same name gives way.
void add_once(std::vector<Attribute>& attributes, const Attribute& attribute) {
  const auto is_same = [&](const Attribute& other) { return other.name == attribute.name; };
  if (std::none_of(attributes.begin(), attributes.end(), is_same)) attributes.push_back(attribute);
}

}  // namespace

std::span<const std::string_view> keep_texts(Graph& graph, const std::vector<std::string>& texts) {
  std::vector<std::string_view> kept(texts.size());
  std::transform(texts.begin(), texts.end(), kept.begin(),
                 [&](const std::string& text) { return graph.keep({text}); });
  return graph.keep_list(kept);
}

std::string_view DebugNodes::reference(const Node& node, int32_t slot) {
  if (body_.role == Body::kFunction) return graph_.keep({node.name, node.outputs[slot].name});
  return slot == 0 ? node.name : graph_.keep({node.name, ":", std::to_string(slot)});
}

const std::vector<Attribute>& DebugNodes::attributes_of(const DebugOp& op, const Watch& watch) {
  std::vector<Attribute>& attributes = shared_[&op];
  if (!attributes.empty()) return attributes;
  if (op.name.ends_with("V2")) {
    throw Error(op.name +
                " belongs to a v2 dump, which only a running program can write; use DebugIdentity, "
                "DebugIdentityV3, DebugNanCount or DebugNumericSummary");
  }
  for (const auto& [name, value] : op.attributes) {
    Attribute& given = attributes.emplace_back(Attribute{graph_.keep({name})});
    std::visit(
        [&]<class T>(const T& held) {
          if constexpr (std::is_same_v<T, std::string>) {
            given.value = graph_.keep({held});
          } else {
            given.value = held;
          }
        },
        value);
  }
  attributes.push_back({"debug_urls", keep_texts(graph_, watch.urls)});
  add_once(attributes, {"gated_grpc", false});
  if (op.name == "DebugNumericSummary") {
    constexpr float kInfinity = std::numeric_limits<float>::infinity();
    for (const Attribute& usual :
         {Attribute{"lower_bound", -kInfinity}, {"upper_bound", kInfinity}, {"mute_if_healthy", false}})
      add_once(attributes, usual);
  }
  return attributes;
}

std::vector<Input> DebugNodes::add_ops(const Watch& watch, const Node& node, int32_t slot,
                                       std::string_view input, std::string_view prefix, bool is_for_import) {
  std::vector<Input> controls;
  const Type type = node.outputs[slot].type;
  const std::string_view tensor = graph_.keep({full_name(body_, node.name), ":", std::to_string(slot)});
  const std::string_view device = whole_device_name(graph_, node.device);
  for (size_t index = 0; index < watch.ops.size(); ++index) {
    const DebugOp& op = watch.ops[index];
    const std::vector<Attribute>& shared = attributes_of(op, watch);
    if (!takes(op.name, type)) {
      selection_.refuse(watch, body_, node, slot, op.name);
      continue;
    }
    const std::string_view control = graph_.keep({"^", prefix, std::to_string(index), "_", op.name});
    controls.push_back({control});
    Node& added = add(control.substr(1), control.substr(control.size() - op.name.size()), input, type);
    added.patches.reserve(shared.size() + 4);
    added.patches.insert(added.patches.end(), shared.begin(), shared.end());
    add_once(added.patches, {"tensor_name", tensor});
    add_once(added.patches, {"device_name", device});
    if (!is_for_import) continue;
    // Grappler would drop it, or fold it away, as it has no state.
    added.patches.push_back({"_grappler_do_not_remove", true});
    // A variable that has no value yet cannot be sent to another device.
    if (type.is_reference)
      added.patches.push_back({"_class", graph_.keep_list<std::string_view>({graph_.keep(
                                             {kColocation, input.substr(0, input.find(':'))})})});
  }
  return controls;
}

Node& DebugNodes::add(std::string_view name, std::string_view op, std::string_view input,
                      Attribute::Value type) {
  return added_.emplace_back(Node{.name = name, .op = op, .inputs = {{input}}, .patches = {{"T", type}}});
}

void DebugNodes::wait_for(int32_t consumer, const std::vector<Input>& controls) {
  if (controls.empty()) return;
  Node& node = body_.nodes[consumer];
  node.inputs.insert(node.inputs.end(), controls.begin(), controls.end());
  node.is_edited = true;
}

void DebugNodes::finish() {
  body_.nodes.reserve(body_.nodes.size() + added_.size());
  for (; !added_.empty(); added_.pop_front()) body_.nodes.push_back(std::move(added_.front()));
}

}  // namespace whynan::graph
