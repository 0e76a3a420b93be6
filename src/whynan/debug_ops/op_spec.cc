#include "whynan/debug_ops/op_spec.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <optional>
#include <set>
#include <stdexcept>

#include "whynan/base/words.h"

namespace whynan::tfdbg {
namespace {

enum class Type : uint8_t { kString, kFloat, kInt, kBool };
using Attributes = std::map<std::string_view, Type>;

const std::map<std::string_view, Attributes>& debug_ops() {
  const auto publishing = [](Attributes own) {
    own.insert({{"device_name", Type::kString}, {"tensor_name", Type::kString}, {"gated_grpc", Type::kBool}});
    return own;
  };
  static const std::map<std::string_view, Attributes> kOps = {
      {"DebugIdentity", publishing({})},
      {"DebugNanCount", publishing({})},
      {"DebugNumericSummary",
       publishing(
           {{"lower_bound", Type::kFloat}, {"upper_bound", Type::kFloat}, {"mute_if_healthy", Type::kBool}})},
      {"DebugIdentityV3",
       publishing({{"io_of_node", Type::kString}, {"is_input", Type::kBool}, {"io_index", Type::kInt}})},
      {"DebugNumericSummaryV2", {{"tensor_debug_mode", Type::kInt}, {"tensor_id", Type::kInt}}},
      {"DebugIdentityV2",
       {{"tfdbg_context_id", Type::kString},
        {"op_name", Type::kString},
        {"output_slot", Type::kInt},
        {"tensor_debug_mode", Type::kInt},
        {"circular_buffer_size", Type::kInt},
        {"tfdbg_run_id", Type::kString}}}};
  return kOps;
}

template <class Number>
std::optional<OpSpec::Value> number_in(std::string_view text) {
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  if constexpr (std::is_same_v<Number, double>) {
    return static_cast<float>(number);  // as TensorFlow does, so 1e39 is infinite and no error
  } else {
    return number;
  }
}

std::optional<OpSpec::Value> value_in(std::string_view text, Type type) {
  if (type == Type::kString) return std::string(text);
  if (type == Type::kFloat) return number_in<double>(text);
  if (type == Type::kInt) return number_in<int64_t>(text);
  std::string word(text);
  std::transform(word.begin(), word.end(), word.begin(),
                 [](unsigned char letter) { return std::tolower(letter); });
  if (word == "true" || word == "t" || word == "1") return true;
  if (word == "false" || word == "f" || word == "0") return false;
  return std::nullopt;
}

}  // namespace

std::string OpSpec::text() const {
  std::vector<std::string> parts;
  for (const auto& attribute : attributes) {
    parts.push_back(std::visit(
        [&](const auto& value) { return fmt::format("{}={}", attribute.first, value); }, attribute.second));
  }
  return parts.empty() ? name : fmt::format("{}({})", name, fmt::join(parts, ";"));
}

OpSpec parse_op_spec(std::string_view text, std::string_view node) {
  const auto error = [&](std::string_view reason) {
    return std::invalid_argument(fmt::format("debug op \"{}\"{}: {}", text,
                                             node.empty() ? "" : fmt::format(" on node {}", node), reason));
  };
  const std::string_view whole = trimmed(text);
  const size_t open = whole.find('(');
  std::string_view list;
  if (open != std::string_view::npos && whole.ends_with(')'))
    list = whole.substr(open + 1, whole.size() - open - 2);
  const auto brackets =
      std::count_if(whole.begin(), whole.end(), [](char letter) { return letter == '(' || letter == ')'; });
  if (brackets != (list.data() == nullptr ? 0 : 2)) throw error("its brackets are not one pair at the end");

  OpSpec spec{std::string(trimmed(whole.substr(0, open)))};
  if (spec.name.empty()) throw error("the op's name is missing");
  const auto op = debug_ops().find(spec.name);
  if (op == debug_ops().end()) {
    std::vector<std::string_view> names;
    for (const auto& known : debug_ops()) names.push_back(known.first);
    throw error(fmt::format("there is no such op; choose from {}", fmt::join(names, ", ")));
  }

  std::set<std::string_view> keys;
  std::vector<std::string_view> unknown;
  while (!list.empty()) {
    const std::string_view segment = trimmed(list.substr(0, list.find(';')));
    list.remove_prefix(std::min(list.find(';'), list.size() - 1) + 1);
    if (segment.empty()) continue;
    const size_t equals = std::min(segment.find('='), segment.size());
    const std::string_view key = trimmed(segment.substr(0, equals));
    const std::string_view given = trimmed(segment.substr(std::min(equals + 1, segment.size())));
    if (key.empty() || given.empty() || given.find('=') != std::string_view::npos) {
      throw error(fmt::format("\"{}\" is not of the form key=value", segment));
    }
    if (!keys.insert(key).second) throw error(fmt::format("{} is given twice", key));
    const auto attribute = op->second.find(key);
    if (attribute == op->second.end()) {
      unknown.push_back(key);
    } else if (std::optional<OpSpec::Value> value = value_in(given, attribute->second)) {
      spec.attributes.emplace_back(key, std::move(*value));
    } else {
      const Type type = attribute->second;
      throw error(fmt::format("{} must be {}, not \"{}\"", key,
                              type == Type::kBool  ? "true or false"
                              : type == Type::kInt ? "an integer"
                                                   : "a number",
                              given));
    }
  }
  if (!unknown.empty()) {
    throw error(fmt::format("{} unknown attribute{}: {}", unknown.size(), unknown.size() == 1 ? "" : "s",
                            fmt::join(unknown, ", ")));
  }
  return spec;
}

}  // namespace whynan::tfdbg
