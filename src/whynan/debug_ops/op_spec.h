#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

namespace whynan::tfdbg {

// A debug op with its attributes, as in "DebugNumericSummary(lower_bound=-1.2; mute_if_healthy=true)".
struct OpSpec {
  using Value = std::variant<std::string, float, int64_t, bool>;

  std::string name;
  std::vector<std::pair<std::string, Value>> attributes;

  // With no spaces, as TensorFlow needs it.
  [[nodiscard]] std::string text() const;
};

// Throws std::invalid_argument. `node`, the node to be watched, is for its message.
OpSpec parse_op_spec(std::string_view text, std::string_view node = "");

}  // namespace whynan::tfdbg
