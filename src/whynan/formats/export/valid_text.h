#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace whynan {

// Protobuf refuses text that is not UTF-8.
inline std::string valid_text(const std::string& text) {
  return nlohmann::json::parse(
      nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
}

}  // namespace whynan
