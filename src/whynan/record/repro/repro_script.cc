#include "whynan/record/repro/repro_script.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>

#include "whynan/base/file.h"
#include "whynan/blame/phrases.h"
#include "whynan/blame/story.h"
#include "whynan/blame/user_terms.h"

namespace whynan {
namespace {

// Python reads a file's encoding from its first two lines, so none of the user's text may be in them.
constexpr std::string_view kScriptHead =
    R"("""Shows again a bad value that whynan found. Exits with 0 if the value appears, and with 1 if not."""

)";

constexpr std::string_view kScriptLoader = R"(

def load(name):
    data = bytearray(Path(__file__).with_name(name).read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    tensors = {}
    for key, entry in json.loads(data[8:start]).items():
        begin, end = entry["data_offsets"]
        raw = torch.frombuffer(data, dtype=torch.uint8)[start + begin : start + end].clone()
        tensors[key] = raw.view(DTYPES[entry["dtype"]]).reshape(entry["shape"])
    return tensors
)";

// On one line, and in valid UTF-8.
std::string one_line(const std::string& text) {
  const std::string quoted = fmt::format("{:?}", text);
  std::string line;
  for (size_t at = 1; at + 1 < quoted.size(); ++at) {
    if (quoted[at] == '\\' && (quoted[at + 1] == '"' || quoted[at + 1] == '\\')) ++at;
    line += quoted[at];
  }
  return line;
}

std::string python_tuple(const Shape& numbers) {
  return fmt::format("({}{})", fmt::join(numbers, ", "), numbers.size() == 1 ? "," : "");
}

std::string window_text(const Window& window) {
  std::vector<std::string> ranges;
  ranges.reserve(window.start.size());
  for (size_t axis = 0; axis < window.start.size(); ++axis)
    ranges.push_back(fmt::format("{}:{}", window.start[axis], window.start[axis] + window.shape[axis]));
  return fmt::format("[{}]", fmt::join(ranges, ", "));
}

std::vector<std::string> preface(const ReproCase& repro_case, const Site& site, const Stack& stack) {
  const Birth& birth = repro_case.birth;
  const bool is_outside = repro_case.source == ReproCase::Source::kOutside;
  const std::string what = !is_outside ? (site.inner_op.empty() ? "" : "the backward of ") + site.op
                           : birth.kind == BirthKind::kUninitialised ? "memory that was never written"
                                                                     : "outside the runtime's ops";
  std::vector<std::string> lines{fmt::format("{} from {}{}, at step {}", number(birth.value), what,
                                             stack.name.empty() ? "" : ", in " + stack.name,
                                             birth.step.value_or(0))};
  if (const Frame* frame = model_frame(stack))
    lines.push_back("  " + model_place(stack) + "  " + frame->source);
  if (repro_case.window) {
    lines.push_back(fmt::format("Only what gives the part {} of {} is saved; the bad element was {}.",
                                window_text(*repro_case.window), subscript(birth.shape),
                                subscript(birth.index)));
  }
  if (repro_case.source == ReproCase::Source::kRecord && repro_case.why_none.empty())
    lines.emplace_back("The tensors were on a GPU, or were gone. This is the first bad element alone.");
  if (birth.count == 0 && repro_case.why_none.empty())
    lines.emplace_back("It reached torch as a plain number, in the call below.");
  if (const auto batch = repro_case.batch.lock()) {
    lines.emplace_back("The batch of that step, in batch.safetensors:");
    for (const std::string& note : batch->notes) lines.push_back("  " + note);
    if (batch->indices)
      lines.push_back(
          fmt::format("  Its rows have the dataset indices {}.", fmt::join(*batch->indices, ", ")));
  }
  return lines;
}

class ReproScript {
 public:
  explicit ReproScript(const ReproCase& repro_case) : exhibit_(repro_case) {}

  std::string render(std::span<const std::string> comments) {
    text_ = kScriptHead;
    for (const std::string& comment : comments) line("# {}", one_line(comment));
    add_imports();
    if (exhibit_.forward) add_forward(*exhibit_.forward);
    add_test();
    add_run();
    line("shown = is_bad(result)");
    line("print(f\"{{int(shown.sum())}} of {{shown.numel()}} elements are {}\")",
         number(exhibit_.birth.value));
    if (exhibit_.is_random && !is_outside()) {
      line("raise SystemExit(0 if shown.any() else \"the value did not appear\")");
    } else {
      line("print(\"element\", list(INDEX), \"is\", result[INDEX].item())");
      line("raise SystemExit(0 if shown[INDEX] else \"the value did not appear\")");
    }
    return std::move(text_);
  }

 private:
  template <class... Arguments>
  void line(fmt::format_string<Arguments...> form, Arguments&&... arguments) {
    text_ += fmt::format(form, std::forward<Arguments>(arguments)...) + "\n";
  }
  [[nodiscard]] bool is_outside() const { return exhibit_.source == ReproCase::Source::kOutside; }

  void add_imports() {
    std::set<std::string> types;
    const auto add_types = [&](std::span<const TensorCopy> tensor_copies) {
      for (const TensorCopy& tensor_copy : tensor_copies) {
        const DType stored = stored_dtype(tensor_copy.dtype);
        types.insert(fmt::format(R"("{}": torch.{})", safetensors_name(stored), info(stored).name));
      }
    };
    add_types(exhibit_.inputs);
    if (exhibit_.forward) add_types(exhibit_.forward->inputs);
    line("\n{}import torch\n", types.empty() ? "" : "import json\nfrom pathlib import Path\n\n");
    line("INDEX = {}  # of the first bad element", python_tuple(exhibit_.index));
    if (types.empty()) return;
    line("DTYPES = {{{}}}", fmt::join(types, ", "));
    text_ += kScriptLoader;
  }

  void add_load(std::string_view indent, std::string_view file, std::span<const TensorCopy> tensor_copies) {
    line("{}inputs = {}", indent,
         tensor_copies.empty() ? "{}" : fmt::format(R"(load("{}.safetensors"))", file));
    for (const TensorCopy& tensor_copy : tensor_copies) {
      if (stored_dtype(tensor_copy.dtype) != tensor_copy.dtype)
        line(R"({0}inputs["{1}"] = torch.view_as_complex(inputs["{1}"]))", indent, tensor_copy.name);
    }
  }

  void add_forward(const ForwardCall& forward) {
    std::vector<std::string> names;
    std::vector<std::string> leaves;
    for (size_t index = 0; index < forward.inputs.size(); ++index) {
      names.push_back(forward.inputs[index].name);
      if (forward.differentiable[index]) leaves.push_back('"' + names.back() + '"');
    }
    line("\n\ndef forward({}):\n    return {}\n\n", fmt::join(names, ", "), forward.call);
    line("# The forward op on its real inputs, and its derivative for a gradient of ones.");
    add_load("", "forward", forward.inputs);
    line("leaves = {{name: inputs[name].requires_grad_() for name in [{}]}}", fmt::join(leaves, ", "));
    text_ += R"(outputs = forward(**inputs)
outputs = [t for t in (outputs if isinstance(outputs, tuple) else [outputs]) if t.requires_grad]
torch.autograd.backward(outputs, [torch.ones_like(t) for t in outputs])
for name, leaf in leaves.items():
    if leaf.grad is not None and (bad := ~leaf.grad.isfinite()).any():
        print(f"backward: where {name} is {leaf[bad][0].item()}, its gradient is {leaf.grad[bad][0].item()}")
)";
  }

  void add_test() {
    const Birth& birth = exhibit_.birth;
    const char* values = info(birth.dtype).size == 1 ? "values.float()" : "values";
    const char* test = std::isnan(birth.value)                         ? "isnan"
                       : info(birth.dtype).kind == DTypeKind::kComplex ? "isinf"
                       : birth.value > 0                               ? "isposinf"
                                                                       : "isneginf";
    line("\n\ndef is_bad(values):\n    return {}.{}()\n\n", values, test);
  }

  [[nodiscard]] std::string stand_ins() const {
    std::vector<std::string> values{"0.0", "1.0", "-1.0"};
    const auto add = [&](double size) {
      const std::string text = fmt::format("{}", size);
      if (!std::isfinite(size) || size <= 1 || std::ranges::find(values, text) != values.end()) return;
      values.push_back(text);
      values.push_back("-" + text);
    };
    double limit = info(DType::kFloat64).largest;
    for (const Overwritten& input : exhibit_.overwritten) limit = std::min(limit, info(input.dtype).largest);
    for (const Overwritten& input : exhibit_.overwritten) add(std::min(input.largest, limit));
    add(limit);
    return fmt::format("{}", fmt::join(values, ", "));
  }

  void add_call(std::string_view indent) {
    add_load(indent, "inputs", exhibit_.inputs);
    for (const Overwritten& input : exhibit_.overwritten) {
      if (!input.is_saved) {
        line(R"({}inputs["{}"] = torch.full({}, stand_in, dtype=torch.{}))", indent, input.name,
             python_tuple(input.shape), info(input.dtype).name);
      } else {
        line(R"({}inputs["{}"].nan_to_num_(stand_in, stand_in, stand_in)  # saved as the op left it)", indent,
             input.name);
      }
    }
    if (!is_outside()) line("{}{}guilty_op(**inputs)", indent, exhibit_.written.empty() ? "result = " : "");
    if (!exhibit_.written.empty()) {
      line(R"({}result = inputs["{}"])", indent, exhibit_.written);
    } else if (exhibit_.result) {
      line("{0}if not torch.is_tensor(result):\n{0}    result = [t for t in result if t is not None][{1}]",
           indent, *exhibit_.result);
    }
  }

  void add_run() {
    if (is_outside()) {
      line("# No op made the value. This is the tensor as it arrived.");
      return add_call("");
    }
    if (exhibit_.forward) line("# The op inside that derivative, on the very values that it had.");
    line("def guilty_op({}):\n    return {}\n\n", fmt::join(exhibit_.names, ", "), exhibit_.call);
    if (!exhibit_.overwritten.empty()) {
      line(
          "# The op worked in place, so the values that it overwrote are gone. A stand-in takes their "
          "place.");
      line("for stand_in in ({}):", stand_ins());
      add_call("    ");
      line("    if is_bad(result){}:", exhibit_.is_random ? ".any()" : "[INDEX]");
      line("        print(\"with\", stand_in, \"as a stand-in for what the op overwrote:\")\n        break");
    } else if (exhibit_.is_random) {
      line("# The op may draw random numbers, and the generator's state is gone. Any element will do.");
      line("for seed in range(100):\n    torch.manual_seed(seed)");
      add_call("    ");
      line("    if is_bad(result).any():\n        break");
    } else {
      add_call("");
    }
  }

  const ReproCase& exhibit_;
  std::string text_;
};

}  // namespace

void write_reproducer(const std::filesystem::path& folder, const ReproCase& repro_case, const Site& site,
                      const Stack& stack) {
  if (!repro_case.inputs.empty()) write_safetensors(folder / "inputs.safetensors", repro_case.inputs);
  if (repro_case.forward) write_safetensors(folder / "forward.safetensors", repro_case.forward->inputs);
  if (const auto batch = repro_case.batch.lock())
    write_safetensors(folder / "batch.safetensors", batch->tensors);
  if (!repro_case.rows.empty()) {
    std::string table = "row,dataset_index\n";
    for (const int64_t row : repro_case.rows)
      table += fmt::format("{},{}\n", row, repro_case.indices->at(static_cast<size_t>(row)));
    append_or_throw(folder / kRowsFile, {table});
  }
  std::vector<std::string> lines = preface(repro_case, site, stack);
  if (repro_case.why_none.empty() && stack.runtime == Runtime::kTorch)
    return append_or_throw(folder / "repro.py", {ReproScript(repro_case).render(lines)});
  const bool is_torch_only = stack.runtime != Runtime::kTorch && !repro_case.inputs.empty();
  lines.push_back(fmt::format("There is no script: {}.",
                              is_torch_only ? "whynan writes them for PyTorch alone" : repro_case.why_none));
  if (!repro_case.inputs.empty()) lines.emplace_back("The op's inputs are in inputs.safetensors.");
  for (std::string& text : lines) text = one_line(text);
  append_or_throw(folder / "README.txt", {fmt::format("{}\n", fmt::join(lines, "\n"))});
}

}  // namespace whynan
