// What a user writes. The name of a part says which kind it is.

#include <numeric>

#include "fuzz/commands.h"
#include "fuzz/targets.h"
#include "whynan/debug_ops/op_spec.h"
#include "whynan/debug_ops/server/gates.h"
#include "whynan/formats/tensorflow/graph_def.h"
#include "whynan/formats/tf_graph/tf_graph.h"
#include "whynan/health/scan.h"
#include "whynan/inspect/slice.h"
#include "whynan/record/settings.h"

namespace whynan::fuzz {
namespace {

template <class Use>
void with_small_tensor(Use use) {
  std::array<float, 24> values{};
  std::iota(values.begin(), values.end(), 0.0F);
  const Shape shape = {2, 3, 4};
  use(tf::Tensor::borrow({values.data(), DType::kFloat32, shape}));
}

void parse_spec(const std::string& text) { tfdbg::parse_op_spec(tfdbg::parse_op_spec(text).text()); }

void parse_watches(const std::string& debug_options) {
  std::vector<graph::Watch> watches;
  for (const auto& [watch, specs] : tf::read_debug_options(debug_options)) {
    for (const std::string& spec : specs) tfdbg::parse_op_spec(spec, watch.node);
    watches.push_back(watch);
  }
  (void)graph::Selection(watches, {}).warnings();
}

void parse_key(const std::string& text) {
  tfdbg::Gates gates;
  gates.add_key({.node = "dense/MatMul", .debug_op = "DebugIdentity"});
  unless_refused([&] { gates.set(text, tfdbg::GateState::kReadOnly); });
  unless_refused([&] { tfdbg::parse_watch_key(text); });
  tf::parse_tensor_name(text);
}

void use_settings(const Choices& choices) {
  const Filters filters = settings_from(choices).filters;
  for (const int64_t step : {int64_t{0}, int64_t{150}, INT64_MAX}) (void)filters.steps.contains(step);
  for (const std::string& pattern : filters.modules) covers_module(pattern, "encoder.layers.0");
}

void parse_slice(const std::string& text) {
  with_small_tensor([&](const tf::Tensor& tensor) {
    const inspect::Slice slice = inspect::slice_of(tensor, text);
    std::string scratch;
    (void)std::string(tf::dense_bytes(slice.view(), scratch));
  });
}

void run_command(const std::string& line) {
  const std::filesystem::path dump = fresh_folder();
  with_small_tensor([&](const tf::Tensor& tensor) {
    tfdbg::dump_tensor(dump, {.node = "x", .debug_op = "DebugIdentity"}, tensor, 1);
  });
  inspect_run(dump, std::array{line});
}

void parse_part(const Part& part) {
  if (part.name == "spec") return parse_spec(part.bytes);
  if (part.name == "watches") return parse_watches(part.bytes);
  if (part.name == "key") return parse_key(part.bytes);
  if (part.name == "slice") return parse_slice(part.bytes);
  if (part.name == "command") return run_command(part.bytes);
  if (part.name == "pyproject.toml") return use_settings(choices_of_project(write_files({part})));
  check_choice(part.name, part.bytes);
  use_settings({{part.name, part.bytes}});
}

}  // namespace

void fuzz_text(const Input& input) {
  if (!input.empty()) unless_argument_refused([&] { parse_part(input[0]); });
}

}  // namespace whynan::fuzz
