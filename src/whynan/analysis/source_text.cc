#include "whynan/analysis/source_text.h"

#include <sstream>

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

std::string nearby_text(const Stack& stack) {
  const Frame* frame = stack.user_frame();
  return (frame != nullptr ? frame->source : "") + "\n" + stack.following;
}

bool uses_name(std::string_view line, std::string_view name) {
  for (size_t at = line.find(name); at != std::string_view::npos; at = line.find(name, at + 1)) {
    if ((at == 0 || !is_name_letter(line[at - 1])) && name_from(line, at) == name) return true;
  }
  return false;
}

// Whether a test on this line picks elements, as in `x[~isnan(x)]`, and does not judge them as a whole.
bool picks_by_test(std::string_view line) {
  line = line.substr(0, line.find('#'));
  if (mentions(line, {"any", "all", "assert", "raise"})) return false;
  const size_t test = std::min(line.find("isnan("), line.find("isfinite("));
  if (test == std::string_view::npos) return false;
  const std::string_view before = line.substr(0, test);
  const bool is_negated = mentions(before, {"not"}) || before.find('~') != std::string_view::npos;
  const bool keeps_numbers = is_negated == line.substr(test).starts_with("isnan");
  if (mentions(before, {"for"})) return keeps_numbers && mentions(before, {"if"});
  const bool is_index =
      std::count(before.begin(), before.end(), '[') > std::count(before.begin(), before.end(), ']');
  const bool is_mask = keeps_numbers && before.find(" = ") != std::string_view::npos;
  return is_index || is_mask || mentions(before, {"where"});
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

bool tests_non_finite(const Stack& stack) {
  return mentions(nearby_text(stack), {"isnan", "isinf", "isfinite"});
}

bool skips_non_finite(const Stack& stack) {
  const std::string text = nearby_text(stack);
  return text.find("nan_to_num") != std::string::npos ||
         mentions(text, {"nanmean", "nansum", "nanmax", "nanmin", "nanmedian", "nanstd", "nanvar",
                         "nanargmax", "nanargmin", "nanpercentile", "nanquantile", "fillna", "dropna"});
}

bool filters_non_finite(const Stack& stack) {
  const Frame* frame = stack.user_frame();
  if (frame == nullptr) return false;
  if (picks_by_test(frame->source)) return true;
  // A later line may as well filter another array.
  const std::string name = whole_operand(frame->source, 0, "=");
  std::istringstream text(stack.following);
  for (std::string line; !name.empty() && std::getline(text, line);) {
    if (uses_name(line, name) && picks_by_test(line)) return true;
  }
  return false;
}

bool handles_non_finite(const Stack& stack) {
  const Frame* frame = stack.user_frame();
  if (frame == nullptr) return false;
  // Only the line itself: the next may as well clean another array.
  const Stack line{.frames = {*frame}};
  return skips_non_finite(line) || mentions(frame->source, {"where"});
}

}  // namespace whynan
