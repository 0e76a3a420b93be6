#include "whynan/blame/case.h"

#include <fmt/core.h>

#include <algorithm>

#include "whynan/base/words.h"
#include "whynan/blame/phrases.h"
#include "whynan/blame/source_text.h"

namespace whynan {

bool Case::op_is(std::initializer_list<std::string_view> names) const { return is_one_of(site().op, names); }

std::optional<double> Case::operand(size_t index) const {
  return index < birth.operands.size() ? birth.operands[index].value : std::nullopt;
}

std::string Case::value() const {
  if (birth.kind == BirthKind::kRefused) return "an error";
  return birth.detail == BirthDetail::kFlag ? "NaN or an infinity" : number(birth.value);
}

std::string Case::at_least(std::string_view x, std::string_view least) const {
  switch (stack().runtime) {
    case Runtime::kTensorFlow:
      return fmt::format("tf.maximum({}, {})", x, least);
    case Runtime::kJax:
      return fmt::format("jnp.maximum({}, {})", x, least);
    case Runtime::kOnnx:
      return fmt::format("Max({}, {})", x, least);
    default:
      return fmt::format("{}.clamp_min({})", x, least);
  }
}

std::string_view Case::producer(size_t index) const {
  if (index >= birth.operands.size()) return "";
  return journal.site(birth.operands[index].producer).op;
}

std::string_view Case::tiny() const { return birth.dtype == DType::kFloat16 ? "1e-4" : "1e-12"; }

std::string_view Case::margin() const {
  return birth.dtype == DType::kFloat16 ? "1e-3" : birth.dtype == DType::kBFloat16 ? "1e-2" : "1e-6";
}

bool Case::has_broadcast_operand() const {
  return std::any_of(birth.operands.begin(), birth.operands.end(), [&](const Evidence& operand) {
    return operand.health.knows(Health::kCount) && operand.health.count != element_count(birth.shape);
  });
}

std::string Case::element(std::string_view otherwise) const {
  const std::string name = variable("");
  if (birth.detail != BirthDetail::kElement) {
    if (name.empty() && otherwise == "element") return "a value";
    return fmt::format("a value of {}", name.empty() ? otherwise : name);
  }
  if (has_broadcast_operand() && !birth.index.empty()) {
    return fmt::format("{}, for element {},", !name.empty() ? name : otherwise, subscript(birth.index));
  }
  if (!name.empty()) return name + subscript(birth.index);
  if (otherwise == "element") return birth.index.empty() ? "the value" : "element " + subscript(birth.index);
  return fmt::format("{}{}{}", otherwise, birth.index.empty() ? "" : " at ", subscript(birth.index));
}

std::string Case::variable(std::string_view otherwise) const {
  const std::vector<Frame>& frames = stack().frames;
  // The line that runs an ONNX model does not spell its nodes.
  const bool has_source = !frames.empty() && !frames[0].library && stack().runtime != Runtime::kOnnx;
  const std::string name = has_source ? operand_name(frames[0].source, site().op) : "";
  return name.empty() ? std::string(otherwise) : name;
}

std::string Case::share() const {
  const int64_t elements = element_count(birth.shape);
  if (elements <= 1 || birth.count == 0) return "";
  return fmt::format(" ({}{} of {} elements)", has_broadcast_operand() ? "in the result, " : "",
                     grouped(std::min(birth.count, elements)), grouped(elements));
}

}  // namespace whynan
