#include "whynan/formats/tensorflow/graph_def.h"

#include <fmt/core.h>

#include <charconv>

#include "whynan/formats/model/fields.h"

namespace whynan::tf {
namespace {

using wire::bytes;

void read_attribute(std::string_view entry, NodeOutline& node) {
  const std::string_view key = wire::payload_of(entry, 1);
  wire::read(wire::payload_of(entry, 2), [&](uint32_t label, wire::Reader& in) {
    if (key == "tensor_name" && label == bytes(2)) node.tensor_name = wire::view(in);
    if (key == "lower_bound" && label == wire::fixed32(4)) node.lower_bound = in.get_float();
    if (key == "upper_bound" && label == wire::fixed32(4)) node.upper_bound = in.get_float();
    if (key == "mute_if_healthy" && label == wire::varint(5)) node.mute_if_healthy = in.get_uint64() != 0;
  });
}

}  // namespace

TensorName parse_tensor_name(std::string_view name) {
  const size_t colon = name.find(':');
  TensorName parsed{std::string(name.substr(0, colon))};
  const char* end = name.data() + name.size();
  const bool has_slot = colon != std::string_view::npos;
  const auto [stop, error] = std::from_chars(has_slot ? name.data() + colon + 1 : end, end, parsed.slot);
  if (parsed.node.empty() || (has_slot && (error != std::errc() || stop != end || parsed.slot < 0))) {
    throw std::invalid_argument(
        fmt::format("Failed to parse tensor name: \"{}\"; give node or node:slot", name));
  }
  return parsed;
}

std::vector<NodeOutline> outline_of(std::string_view graph_def) {
  std::vector<NodeOutline> nodes;
  wire::read(graph_def, [&](uint32_t outer, wire::Reader& graph) {
    if (outer != bytes(1)) return;
    NodeOutline& node = nodes.emplace_back();
    wire::read(wire::view(graph), [&](uint32_t label, wire::Reader& in) {
      if (label == bytes(1)) node.name = wire::view(in);
      if (label == bytes(2)) node.op = wire::view(in);
      if (label == bytes(3)) node.inputs.emplace_back(wire::view(in));
      if (label == bytes(5)) read_attribute(wire::view(in), node);
    });
  });
  return nodes;
}

}  // namespace whynan::tf
