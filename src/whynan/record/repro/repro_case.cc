#include "whynan/record/repro/repro_case.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <sstream>
#include <utility>

#include "whynan/lineage/elements.h"
#include "whynan/record/site_table.h"

namespace whynan {
namespace {

bool shows_birth(const Operand& operand, const Birth& birth) {
  const TensorView& view = operand.view;
  if (operand.storage == nullptr || operand.is_on_device() || operand.unread || view.dtype != birth.dtype ||
      birth.index.size() != view.shape.size() || !std::ranges::equal(view.shape, birth.shape)) {
    return false;
  }
  const Shape strides = strides_for(view, view.shape);
  int64_t offset = 0;
  for (size_t axis = 0; axis < strides.size(); ++axis) offset += strides[axis] * birth.index[axis];
  return operand.elements() > 0 && class_of(load_at(view, offset)) == class_of(birth.value);
}

const Operand* showing_birth(std::span<const Operand> operands, const Birth& birth) {
  const auto found = std::find_if(operands.begin(), operands.end(),
                                  [&](const Operand& operand) { return shows_birth(operand, birth); });
  return found == operands.end() ? nullptr : &*found;
}

std::optional<int64_t> dim_in(const std::string& call) {
  constexpr std::string_view kKey = " dim=";
  const size_t at = call.find(kKey);
  return at == std::string::npos ? std::nullopt
                                 : std::optional(std::strtoll(call.c_str() + at + kKey.size(), nullptr, 10));
}

Window place_window(ReproCase& repro_case, std::span<const CutInput> inputs, int64_t wanted_bytes) {
  const Birth& birth = repro_case.birth;
  Window window = window_around(inputs, birth.shape, birth.index, wanted_bytes);
  repro_case.index = birth.index;
  for (size_t axis = 0; axis < birth.index.size(); ++axis) repro_case.index[axis] -= window.start[axis];
  if (window.shape != birth.shape) repro_case.window = window;
  return window;
}

ReproCase from_outside(const Birth& birth, const Operand& tensor, int64_t wanted_bytes) {
  ReproCase repro_case{.birth = birth, .source = ReproCase::Source::kOutside};
  const auto tied = tie_to_output({&tensor.view, 1}, birth.shape, "", {.flags = op_flag::kElementwise}, {});
  repro_case.inputs.push_back(copy_within(tied[0], place_window(repro_case, tied, wanted_bytes)));
  repro_case.written = repro_case.inputs[0].name = "tensor";
  return repro_case;
}

// The op's tensors that the bad element may depend on, with a name for each in `spelling`. Of a call that
// works on lists, such as a fused optimizer's, that leaves one place in each list.
std::vector<const Operand*> name_tensors(const WhynanCall& raw, const OpCall& call, uint32_t lane,
                                         Spelling& spelling) {
  const auto is_tensor = [](const Operand& input) { return input.storage != nullptr; };
  if (std::ssize(spelling.names) != std::ranges::count_if(call.inputs, is_tensor)) spelling = {};
  const std::vector<std::string> given = std::exchange(spelling.names, {});
  std::vector<const Operand*> tensors;
  for (size_t index = 0, number = 0; index < call.inputs.size(); ++index) {
    if (!is_tensor(call.inputs[index])) continue;
    std::string name = given.empty() ? fmt::format("input_{}", number) : given[number];
    ++number;
    const uint32_t own = lane != 0 ? raw.inputs[index].lane : 0;
    if (own != 0 && own != lane) continue;
    const size_t list = own != 0 ? spelling.call.find("[" + name.substr(0, name.rfind('_')) + "_0") : 0;
    if (own != 0 && list != std::string::npos)
      spelling.call.replace(list + 1, spelling.call.find(']', list) - list - 1, name);
    tensors.push_back(&call.inputs[index]);
    spelling.names.push_back(std::move(name));
  }
  return tensors;
}

ReproCase from_op(const Birth& birth, const WhynanCall& raw, const OpCall& call, const Operand& output,
                  int64_t wanted_bytes) {
  const auto place = static_cast<size_t>(&output - call.outputs.data());
  const std::string& op = static_cast<const Op*>(raw.op)->name;
  const uint32_t lane = place < raw.output_count && op.starts_with("fused_") ? raw.outputs[place].lane : 0;
  Spelling spelling = parse_spelling(raw.to_python != nullptr ? raw.to_python(raw.context) : nullptr);
  const std::vector<const Operand*> tensors = name_tensors(raw, call, lane, spelling);
  std::vector<TensorView> views;
  for (const Operand* input : tensors) {
    views.push_back(input->view);
    if (input->unread) views.back().data = nullptr;
  }

  ReproCase repro_case{.birth = birth, .call = spelling.call, .names = spelling.names};
  repro_case.is_random = raw.rerun == nullptr;
  if (call.outputs.size() > 1) repro_case.result = place;
  // Only a spelling tells that the operands are in torch's order. A shape in it would not fit a part.
  const bool may_cut = repro_case.call.empty() ? call.op.is(op_flag::kElementwise)
                                               : repro_case.call.find("torch.zeros(") == std::string::npos;
  const OpTraits traits = lane != 0 ? OpTraits{.flags = op_flag::kElementwise} : call.op;
  const auto tied = may_cut ? tie_to_output(views, birth.shape, op, traits, dim_in(repro_case.call))
                            : tie_to_output(views, birth.shape, "", {}, {});
  const Window window = place_window(repro_case, tied, wanted_bytes);
  if (const int64_t bytes = bytes_within(tied, window); bytes > kMaxCaseBytes) {
    repro_case.why_none =
        fmt::format("the bad element needs {:.1f} MiB of the op's inputs, and at most {} MiB are kept",
                    static_cast<double>(bytes) / (1U << 20U), kMaxCaseBytes >> 20U);
    repro_case.window.reset();
    return repro_case;
  }
  if (repro_case.call.empty())
    repro_case.why_none = "the op is not one that a script can call with torch alone";
  for (size_t index = 0; index < tensors.size(); ++index) {
    const Operand& input = *tensors[index];
    const std::string& name = repro_case.names[index];
    if (input.written && input.storage == output.storage && input.offset == output.offset &&
        repro_case.call.find(" out=") == std::string::npos && repro_case.written.empty()) {
      repro_case.written = name;
    }
    if (input.lost && !input.unread) {
      const bool is_saved = !input.written || !call.op.is(op_flag::kElementwise);
      repro_case.overwritten.push_back(
          {name, input.view.dtype, shape_within(tied[index], window), input.storage->largest, is_saved});
      if (!is_saved) continue;
    }
    if (input.unread && repro_case.call.empty()) continue;
    repro_case.inputs.push_back(copy_within(tied[index], window));
    repro_case.inputs.back().name = name;
  }
  return repro_case;
}

// A non-finite number that the program passed to the op shows in the op's output.
std::optional<Birth> as_seen_in(const Operand& output, Birth birth) {
  for (const ValueClass kind : {class_of(birth.value), kNan, kPosInf, kNegInf}) {
    if (!holds(output.health, kind)) continue;
    birth.value = value_of(kind);
    birth.shape.assign(output.view.shape.begin(), output.view.shape.end());
    birth.index = index_of(first_of(output.view, kind).value_or(0), birth.shape);
    return birth;
  }
  return std::nullopt;
}

}  // namespace

Spelling parse_spelling(const char* text) {
  Spelling spelling;
  const std::string_view whole = text != nullptr ? text : "";
  const size_t end = whole.find('\n');
  if (end == std::string_view::npos) return spelling;
  std::istringstream names(std::string(whole.substr(0, end)));
  for (std::string name; names >> name;) spelling.names.push_back(name);
  spelling.call = whole.substr(end + 1);
  return spelling;
}

int64_t ReproCase::bytes() const { return bytes_of(inputs) + (forward ? bytes_of(forward->inputs) : 0); }

std::optional<ReproCase> take_repro_case(const Birth& birth, const WhynanCall& raw, const OpCall& call,
                                         int64_t wanted_bytes) {
  const auto is_on_device = std::mem_fn(&Operand::is_on_device);
  if (std::ranges::any_of(call.inputs, is_on_device) || std::ranges::any_of(call.outputs, is_on_device))
    return {};
  if (birth.count == 0) {
    const auto seen = call.outputs.empty() ? std::nullopt : as_seen_in(call.outputs[0], birth);
    if (!seen) return {};
    return from_op(*seen, raw, call, call.outputs[0], wanted_bytes);
  }
  const Operand* output = showing_birth(call.outputs, birth);
  if (!birth.operands.empty()) {
    if (output == nullptr) return {};
    return from_op(birth, raw, call, *output, wanted_bytes);
  }
  const Operand* input = showing_birth(call.inputs, birth);
  if (input == nullptr && output == nullptr) return {};
  return from_outside(birth, input != nullptr ? *input : *output, wanted_bytes);
}

ReproCase repro_case_from_record(const Birth& birth, const std::string& op) {
  ReproCase repro_case{.birth = birth, .source = ReproCase::Source::kRecord};
  const OpTraits traits = op_traits(op);
  const bool is_cast = traits.is(op_flag::kCasts);
  // The record has no options, such as a factor, and no word of which way round a subtraction went.
  const bool is_told = traits.is(op_flag::kElementwise) && op != "sub" && !birth.operands.empty() &&
                       birth.count > 0 && info(birth.dtype).kind == DTypeKind::kFloat &&
                       (traits.is(op_flag::kHasPoles | op_flag::kDivides) ||
                        (traits.formula != nullptr && birth.operands.size() <= 2));
  const auto operands = std::span(birth.operands).last(is_cast && is_told ? 1 : birth.operands.size());
  const auto is_known = [](const Evidence& operand) { return operand.value.has_value(); };
  if (!is_told || !std::ranges::all_of(operands, is_known)) {
    repro_case.why_none = birth.operands.empty() && !birth.masks.empty()
                              ? "no op made the value: a mask was carried into the loss"
                              : "the tensors were on a GPU, or were gone by the time that the value did harm";
    return repro_case;
  }
  std::vector<std::string> arguments;
  for (const Evidence& operand : operands) {
    const DType dtype = operand.dtype == DType::kUnknown ? DType::kFloat64 : operand.dtype;
    const double value = operand.value.value_or(0);
    const std::string number =
        std::isfinite(value) ? fmt::format("{:#}", value) : fmt::format("float('{}')", value);
    // With an axis, a tensor keeps its type when it meets a number.
    arguments.push_back(
        fmt::format(fmt::runtime(operand.dtype == DType::kUnknown ? "torch.tensor({}, dtype=torch.{})"
                                                                  : "torch.tensor([{}], dtype=torch.{})"),
                    number, info(dtype).name));
  }
  repro_case.call = is_cast ? fmt::format("{}.to(torch.{})", arguments[0], info(birth.dtype).name)
                            : fmt::format("torch.ops.aten.{}({})", op, fmt::join(arguments, ", "));
  repro_case.index = {0};
  return repro_case;
}

}  // namespace whynan
