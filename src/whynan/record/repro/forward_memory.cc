#include "whynan/record/repro/forward_memory.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "whynan/blame/phrases.h"
#include "whynan/record/tracked_storage.h"

namespace whynan {
namespace {

constexpr int64_t kLeastAllowance = int64_t{64} << 10U;
constexpr int64_t kFirstAllowance = int64_t{4} << 20U;
constexpr int64_t kMaxCallAllowance = int64_t{1} << 20U;
constexpr int64_t kBytesWrittenPerCopy = 32;
constexpr int64_t kCostOfStrides = 4;

bool has_steep_derivative(const Op& op) {
  if (op.traits.is(op_flag::kHasPoles | op_flag::kDivides)) return true;
  if ((op.traits.flags & ~op_flag::kElementwise) != 0) return false;
  const std::string_view name = op.name;
  return name.starts_with("linalg_") || name.starts_with("std") || name == "norm" || name == "atan2" ||
         name == "logsumexp" || name == "logaddexp";
}

// A replay's tensors have no graph, so there a weight is known only by its record.
bool is_of_model(const Operand& input) {
  return input.storage != nullptr &&
         (input.differentiable || tracked(input).from_model || input.storage->weight);
}

}  // namespace

void ForwardMemory::see(const WhynanCall& raw, const OpCall& call) {
  for (const Operand& output : call.outputs) bytes_written_ += output.storage_bytes;
  const Op& op = *static_cast<const Op*>(raw.op);
  if (call.moment.phase != Phase::kForward) {
    // A checkpoint runs its forward ops again here.
    if (raw.differentiable && has_steep_derivative(op)) keep_call(raw, call);
    is_over_ = true;
    return;
  }
  const bool in_module = sites_.facts(raw.stack).in_module;
  // A frozen layer has no weight that says so.
  const bool is_layer = in_module && (call.op.is(op_flag::kContracts) || op.name == "embedding");
  const bool is_in_model = is_layer || std::any_of(call.inputs.begin(), call.inputs.end(), is_of_model);
  if (is_in_model && (raw.differentiable || in_module)) {
    // With no backward pass to end it, a pass lasts until its first op comes again.
    const bool comes_again = call.moment.site == start_.site && !raw.differentiable;
    if (is_over_ || comes_again || call.moment.step != start_.step) begin_pass(call.moment);
    keep_batch(call, in_module);
    if (raw.differentiable && has_steep_derivative(op)) keep_call(raw, call);
  }
  for (const Operand& output : call.outputs) tracked(output).from_model = is_in_model;
}

void ForwardMemory::begin_pass(const Moment& moment) {
  const int64_t share = std::exchange(bytes_written_, 0) / kBytesWrittenPerCopy;
  batch_allowance_ = pass_++ == 0 ? kFirstAllowance : std::clamp(share, kLeastAllowance, kMaxCaseBytes);
  call_allowance_ = std::min(batch_allowance_, kMaxCallAllowance);
  start_ = moment;
  is_over_ = false;
  tensor_count_ = call_count_ = 0;
}

bool ForwardMemory::can_afford(const TensorView& view, int64_t& allowance) {
  const bool has_gaps_in_rows = !view.strides.empty() && view.strides.back() != info(view.dtype).size;
  const int64_t cost = dense_bytes(view) * (has_gaps_in_rows ? kCostOfStrides : 1);
  if (cost > allowance || view.device != Device::kCpu) return false;
  allowance -= cost;
  return true;
}

void ForwardMemory::keep_batch(const OpCall& call, bool in_module) {
  const bool is_first = tensor_count_ == 0;
  for (const Operand& input : call.inputs) {
    if (input.storage == nullptr || is_of_model(input) || input.written || input.view.shape.empty()) continue;
    if (input.elements() == 0) continue;
    TrackedStorage& storage = tracked(input);
    const bool is_unchanged = storage.batch_pass != 0 && storage.batch_version == storage.id.version;
    storage.batch_pass = pass_;
    storage.batch_version = storage.id.version;
    // A buffer or a frozen weight, unless the model starts with it.
    if (is_unchanged && in_module && !is_first && input.covers_storage()) continue;
    const auto known = std::span(tensors_).first(std::min(tensor_count_, kMaxTensors));
    const auto is_same = [&](const Tensor& tensor) { return tensor.data == input.view.data; };
    if (is_unchanged && std::any_of(known.begin(), known.end(), is_same)) continue;
    if (tensor_count_++ >= kMaxTensors) continue;
    Tensor& tensor = tensors_[tensor_count_ - 1];
    tensor.data = input.view.data;
    tensor.site = call.moment.site;
    tensor.is_kept = can_afford(input.view, batch_allowance_);
    if (tensor.is_kept) {
      tensor.tensor_copy.copy(input.view);
    } else {
      tensor.tensor_copy.dtype = input.view.dtype;
      tensor.tensor_copy.shape.assign(input.view.shape.begin(), input.view.shape.end());
    }
  }
}

void ForwardMemory::keep_call(const WhynanCall& raw, const OpCall& call) {
  if (raw.to_python == nullptr) return;
  int64_t allowance = call_allowance_;
  size_t count = 0;
  for (const Operand& input : call.inputs) {
    if (input.storage == nullptr) continue;
    if (input.written || !can_afford(input.view, allowance)) return;
    ++count;
  }
  // Spelling a call takes about as long as copying this much.
  constexpr int64_t kCostOfSpelling = 8192;
  if (allowance < kCostOfSpelling) return;
  const char* spelling = raw.to_python(raw.context);
  if (spelling == nullptr) return;
  call_allowance_ = allowance - kCostOfSpelling;
  Call& kept = calls_[call_count_++ % kMaxCalls];
  kept.node = raw.end_new_node - 1;
  kept.spelling = spelling;
  kept.inputs.resize(count);
  kept.differentiable.clear();
  for (const Operand& input : call.inputs) {
    if (input.storage == nullptr) continue;
    kept.inputs[kept.differentiable.size()].copy(input.view);
    // A dispatch mode runs below autograd, and may not be told.
    kept.differentiable.push_back(is_of_model(input) && is_inexact(input.view.dtype));
  }
}

std::shared_ptr<const Batch> ForwardMemory::batch_of(int64_t step) {
  if (tensor_count_ == 0 || step != start_.step) return nullptr;
  if (copied_ == std::pair(pass_, tensor_count_)) return copies_.back();
  Batch batch;
  for (const Tensor& tensor : std::span(tensors_).first(std::min(tensor_count_, kMaxTensors))) {
    const Site site = sites_.site(tensor.site);
    const std::string name = fmt::format("tensor_{}", batch.tensors.size());
    batch.notes.push_back(
        fmt::format("{}: {}[{}], read by {} at {}", tensor.is_kept ? name : "too large to keep",
                    info(tensor.tensor_copy.dtype).name, fmt::join(tensor.tensor_copy.shape, ", "), site.op,
                    place(sites_.stack(site.stack))));
    if (tensor.is_kept) batch.tensors.emplace_back(tensor.tensor_copy).name = name;
  }
  if (tensor_count_ > kMaxTensors)
    batch.notes.push_back(fmt::format("not kept: {} more", tensor_count_ - kMaxTensors));
  constexpr size_t kMaxCopies = 16;
  const int64_t bytes = bytes_of(batch.tensors);
  while (!copies_.empty() &&
         (copies_.size() >= kMaxCopies || bytes * (std::ssize(copies_) + 1) > kMaxCaseBytes))
    copies_.pop_front();
  copies_.push_back(std::make_shared<const Batch>(std::move(batch)));
  copied_ = {pass_, tensor_count_};
  return copies_.back();
}

std::optional<ForwardCall> ForwardMemory::call_of(uint64_t node) const {
  const auto found =
      std::find_if(calls_.begin(), calls_.end(), [&](const Call& call) { return call.node == node; });
  if (node == 0 || found == calls_.end()) return std::nullopt;
  const Spelling spelling = parse_spelling(found->spelling.c_str());
  if (spelling.names.size() != found->inputs.size()) return std::nullopt;
  ForwardCall call{spelling.call, found->inputs, found->differentiable};
  for (size_t index = 0; index < call.inputs.size(); ++index) call.inputs[index].name = spelling.names[index];
  return call;
}

}  // namespace whynan
