#include "whynan/record/repro/batch_follower.h"

#include <utility>

#include "whynan/health/scan.h"

namespace whynan {
namespace {

constexpr size_t kMaxPrepared = 4096;

bool may_reorder_rows(std::string_view op) {
  constexpr std::array<std::string_view, 9> kStarts = {"index", "gather", "take",  "flip",   "roll",
                                                       "sort",  "cat",    "stack", "scatter"};
  return std::ranges::any_of(kStarts, [&](std::string_view start) { return op.starts_with(start); });
}

}  // namespace

DatasetIndices BatchFollower::indices_of(const Operand& input) const {
  if (input.storage == nullptr || input.view.shape.empty()) return nullptr;
  DatasetIndices indices = BatchLabels::instance().find(input.view.data).indices;
  for (const auto& prepared : prepared_) {
    if (indices || prepared.empty()) continue;
    if (const auto found = prepared.find(input.storage->id.storage); found != prepared.end())
      indices = found->second;
  }
  return indices && std::ssize(*indices) == input.view.shape[0] ? indices : nullptr;
}

void BatchFollower::see_preparation(const OpCall& call, std::string_view op) {
  DatasetIndices indices;
  for (const Operand& input : call.inputs) {
    DatasetIndices own = indices_of(input);
    if (own && indices && own != indices) return;
    if (own) indices = std::move(own);
  }
  if (!indices || may_reorder_rows(op)) return;
  if (prepared_[0].size() >= kMaxPrepared) prepared_[1] = std::exchange(prepared_[0], {});
  for (const Operand& output : call.outputs) prepared_[0][output.storage->id.storage] = indices;
}

std::string BatchFollower::name_of(const OpCall& call, const Operand& input) {
  BatchLabels::Label label = BatchLabels::instance().find(input.view.data);
  if (label.elements != input.elements()) label.name.clear();
  // Arguments are labelled only when a stack is new. Later passes bring theirs to the same places.
  const auto index = static_cast<size_t>(&input - call.inputs.data());
  const auto [known, is_new] = names_.try_emplace({call.moment.site, index}, label.name);
  if (label.name.empty()) return known->second;
  if (known->second != label.name) known->second.clear();  // one line reads several tensors in this way
  return std::move(label.name);
}

Shape bad_rows(const TensorView& tensor, int64_t row_count, ValueClass kind) {
  if (tensor.shape.empty() || tensor.device != Device::kCpu || tensor.data == nullptr ||
      !is_inexact(tensor.dtype) || row_count == 0 || tensor.shape[0] % row_count != 0)
    return {};
  Shape shape(tensor.shape.begin(), tensor.shape.end());
  shape[0] /= row_count;
  const int64_t stride =
      tensor.strides.empty() ? element_count(shape) * info(tensor.dtype).size : shape[0] * tensor.strides[0];
  Shape rows;
  for (int64_t row = 0; row < row_count; ++row) {
    const TensorView part{static_cast<const char*>(tensor.data) + row * stride, tensor.dtype, shape,
                          tensor.strides};
    if (holds(check(part, {.threads = 1}), kind)) rows.push_back(row);
    if (std::ssize(rows) > (row_count + 1) / 2) return {};
  }
  return rows;
}

}  // namespace whynan
