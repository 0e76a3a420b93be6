#include "whynan/blame/source_text.h"

#include "whynan/base/words.h"
#include "whynan/ops/op_rule.h"

namespace whynan {
namespace {

bool is_name_letter(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_' || letter == '.';
}

std::string_view name_from(std::string_view text, size_t start) {
  start = std::min(text.find_first_not_of(' ', start), text.size());
  size_t end = start;
  while (end < text.size() && is_name_letter(text[end])) ++end;
  return text.substr(start, end - start);
}

// The name at `start`, if it is a whole operand and not the start of a call, an index or a longer expression.
std::string whole_operand(std::string_view text, size_t start, std::string_view may_follow) {
  const std::string_view name = name_from(text, start);
  if (name.empty() || std::isdigit(static_cast<unsigned char>(name.front())) != 0) return "";
  const size_t next =
      text.find_first_not_of(' ', static_cast<size_t>(name.data() - text.data()) + name.size());
  const bool ends = next == std::string_view::npos || may_follow.find(text[next]) != std::string_view::npos;
  return ends ? std::string(name) : "";
}

size_t only_place_of(std::string_view text, std::string_view part) {
  const size_t place = text.find(part);
  return place == text.rfind(part) ? place : std::string_view::npos;
}

}  // namespace

std::string operand_name(std::string_view source, std::string_view op) {
  source = source.substr(0, source.find('#'));
  if (const size_t slash = only_place_of(source, "/");
      slash != std::string_view::npos && (op == "div" || op == "reciprocal")) {
    return whole_operand(source, slash + (source.substr(slash).starts_with("/=") ? 2 : 1), ",)+-]");
  }
  size_t call = only_place_of(source, std::string(op) + "(");
  if (call == std::string_view::npos) call = only_place_of(source, std::string(op) + "_(");
  if (call == std::string_view::npos) return "";
  size_t start = call;
  while (start > 0 && is_name_letter(source[start - 1])) --start;
  std::string_view receiver = source.substr(start, call - start);
  if (!receiver.empty() && (!receiver.ends_with('.') || receiver.starts_with('.'))) return "";
  if (!receiver.empty()) receiver.remove_suffix(1);
  const bool is_function = receiver.empty() || receiver == "F" ||
                           mentions(receiver, {"torch", "np", "numpy", "jnp", "tf", "functional", "linalg",
                                               "ops", "keras", "jax", "lax"});
  const bool wants_divisor = op_traits(op).divisor > 0;
  if (op_traits(op).divisor > 1) return "";
  if (is_function == wants_divisor) return is_function ? "" : std::string(receiver);
  return whole_operand(source, source.find('(', call) + 1, ",)");
}

}  // namespace whynan
