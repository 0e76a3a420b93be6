#include "whynan/graph/graph.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace whynan::graph {

std::string Type::name() const {
  constexpr std::array<std::string_view, 6> kNames = {"unknown", "", "q", "string", "resource", "variant"};
  std::string text(kNames[kind]);
  if (kind == kNumber || kind == kQuantised) text += info(dtype).name;
  return is_reference ? text + "_ref" : text;
}

std::string_view Graph::keep(std::initializer_list<std::string_view> parts) {
  size_t size = 0;
  for (const std::string_view part : parts) size += part.size();
  char* const start = static_cast<char*>(arena_->allocate(size, 1));
  char* end = start;
  for (const std::string_view part : parts) end = std::copy(part.begin(), part.end(), end);
  return {start, size};
}

Consumers::Consumers(const Body& body) : starts_(body.nodes.size() + 2) {
  const auto for_each_edge = [&](auto visit) {
    for (int32_t node = 0; node < std::ssize(body.nodes); ++node) {
      const std::vector<Input>& inputs = body.nodes[node].inputs;
      for (int32_t input = 0; input < std::ssize(inputs); ++input) {
        if (inputs[input].node != kNoNode) visit(inputs[input].node, Use{node, input});
      }
    }
  };
  for_each_edge([&](int32_t source, Use) { ++starts_[source + 2]; });
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  uses_.resize(starts_.back());
  for_each_edge([&](int32_t source, Use use) { uses_[starts_[source + 1]++] = use; });
}

std::string full_name(const Body& body, std::string_view node) {
  return body.role == Body::kFunction ? std::string(body.name).append("/").append(node) : std::string(node);
}

}  // namespace whynan::graph
