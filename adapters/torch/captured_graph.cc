#include "captured_graph.h"

#include <ATen/ops/_foreach_max.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <bit>
#include <map>
#include <span>

#include "hazards.h"
#include "sink_scan.h"
#include "tensors.h"

namespace whynan::torch_adapter {
namespace {

// So many runs that go non-finite alike are replayed, and then one at each power of two.
constexpr int64_t kRepeatsReplayed = 32;

bool has_own_generator(const Arguments& arguments) {
  return std::ranges::any_of(arguments.values, [](const c10::IValue& value) {
    return value.isGenerator() && value.toGenerator().defined();
  });
}

using ByType = std::map<c10::ScalarType, std::vector<at::Tensor>>;

// Uses torch's reductions in place of whynan's kernel, since torch keeps their results for the graph's life.
void add_flags(c10::ArrayRef<at::Tensor> tensors, ByType& flags) {
  const OnlyKernels only_kernels;
  ByType by_type;
  for (const at::Tensor& given : tensors) {
    if (!has_floats(given) || !given.is_cuda()) continue;
    const at::Tensor tensor = given.itemsize() == 1 ? given.to(at::kHalf) : given;  // which torch can reduce
    by_type[tensor.scalar_type()].push_back(tensor);
  }
  for (const auto& [type, alike] : by_type) {
    std::vector<at::Tensor>& kept = flags[c10::toRealValueType(type)];
    std::ranges::move(at::_foreach_norm(alike, INFINITY), std::back_inserter(kept));
    // It tells an overflow from a mask, whose magnitude is the same.
    if (!c10::isComplexType(type)) std::ranges::move(at::_foreach_max(alike), std::back_inserter(kept));
  }
}

}  // namespace

void CapturedGraph::prepare(const Arguments& arguments) {
  is_whole_ = is_whole_ && gpu_of(arguments) && Tape::can_hold(arguments) && !has_own_generator(arguments) &&
              !arguments.plan.is_collective;
  // An index that a replay advances twice could fail an assertion, which the program would not survive.
  is_whole_ =
      is_whole_ && tape.save_for_replay(arguments, true, running_node() != 0) != Tape::Unsaved::kIntegers;
  if (is_whole_) add_flags(hazards_of(arguments), hazard_flags_);
}

void CapturedGraph::append(const c10::OperatorHandle& op, const Arguments& arguments, Results results,
                           const CallFacts& facts) {
  if (!is_whole_) return;
  add_flags(hazards_among(results, arguments.plan), hazard_flags_);
  tape.append(op, arguments, results, facts, {});
}

void CapturedGraph::end_capture() {
  const ByType of_hazards = std::exchange(hazard_flags_, {});
  if (!is_whole_) return tape.clear();
  ByType of_outputs;
  add_flags(outputs(), of_outputs);
  // Joined inside the graph, so that each run takes one copy to read.
  const OnlyKernels only_kernels;
  std::vector<at::Tensor> parts;
  for (const auto& [type, flags] : of_hazards) {
    parts.push_back(at::stack(flags).to(at::kDouble));
    hazard_count_ += flags.size();
  }
  for (const auto& [type, flags] : of_outputs) parts.push_back(at::stack(flags).to(at::kDouble));
  if (!parts.empty()) flags_ = at::cat(parts);
}

std::vector<at::Tensor> CapturedGraph::outputs() const {
  std::vector<at::Tensor> tensors = tape.live_results();
  std::ranges::move(tape.written_parts(), std::back_inserter(tensors));
  return tensors;
}

CapturedGraph::Finding CapturedGraph::read_flags() {
  if (!flags_.defined()) return kFinite;
  const OnlyKernels only_kernels;
  const at::Tensor largest = flags_.cpu();
  std::vector<int8_t> classes;
  for (const double value : std::span(largest.const_data_ptr<double>(), flags_.numel()))
    classes.push_back(static_cast<int8_t>(std::isnan(value)   ? 2
                                          : std::isinf(value) ? (value > 0 ? 1 : -1)
                                                              : 0));
  const bool is_as_before = std::exchange(last_classes_, classes) == classes;
  if (std::ranges::count(classes, 0) == std::ssize(classes)) return kFinite;
  if (is_as_before) ++repeats_;
  const bool is_due =
      !is_as_before || repeats_ < kRepeatsReplayed || std::has_single_bit(static_cast<uint64_t>(repeats_));
  if (!is_due) return kAsBefore;
  const auto of_hazards = std::span(classes).first(hazard_count_);
  return std::ranges::count(of_hazards, 0) < std::ssize(of_hazards) ? kNewsInHazard : kNewsInOutput;
}

}  // namespace whynan::torch_adapter
