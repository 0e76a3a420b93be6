#include "whynan/record/repro/forward_memory.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "whynan/blame/phrases.h"
#include "whynan/blame/user_terms.h"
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
  } else if (!is_in_model) {
    follower_.see_preparation(call, op.name);
    if (in_module && !is_over_) keep_arguments(call);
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
  mixes_batches_ = false;
  if (std::exchange(indices_, nullptr)) BatchLabels::instance().set_current(nullptr);
}

void ForwardMemory::note_indices(const Operand& input) {
  DatasetIndices indices = follower_.indices_of(input);
  if (!indices || indices == indices_ || mixes_batches_) return;
  mixes_batches_ = indices_ != nullptr;
  indices_ = mixes_batches_ ? nullptr : std::move(indices);
  BatchLabels::instance().set_current(indices_);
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
    note_indices(input);
    TrackedStorage& storage = tracked(input);
    const bool is_unchanged = storage.batch_pass != 0 && storage.batch_version == storage.id.version;
    storage.batch_pass = pass_;
    storage.batch_version = storage.id.version;
    // A buffer or a frozen weight, unless the model starts with it.
    if (is_unchanged && in_module && !is_first && input.covers_storage()) continue;
    const auto is_same = [&](const Tensor& tensor) { return tensor.data == input.view.data; };
    if (is_unchanged && std::ranges::any_of(tensors(), is_same)) continue;
    keep(call, input, follower_.name_of(call, input));
  }
}

// Labels and masks are often changed before they meet a weight.
void ForwardMemory::keep_arguments(const OpCall& call) {
  for (const Operand& input : call.inputs) {
    if (input.storage == nullptr || input.written || input.view.shape.empty() || input.elements() == 0)
      continue;
    if (std::string name = follower_.name_of(call, input); !name.empty()) keep(call, input, std::move(name));
  }
}

void ForwardMemory::keep(const OpCall& call, const Operand& input, std::string name) {
  const auto namesake = std::ranges::find(tensors(), name, &Tensor::name);
  if (!name.empty() && namesake != tensors().end()) {
    if (namesake->data == input.view.data) return;
    name.clear();
  }
  if (tensor_count_++ >= kMaxTensors) return;
  Tensor& tensor = tensors_[tensor_count_ - 1];
  tensor.data = input.view.data;
  tensor.site = call.moment.site;
  tensor.name = std::move(name);
  tensor.is_kept = can_afford(input.view, batch_allowance_);
  if (tensor.is_kept) {
    tensor.tensor_copy.copy(input.view);
  } else {
    tensor.tensor_copy.dtype = input.view.dtype;
    tensor.tensor_copy.shape.assign(input.view.shape.begin(), input.view.shape.end());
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
  Batch batch{.indices = indices_};
  for (const Tensor& tensor : tensors()) {
    const Site site = sites_.site(tensor.site);
    const std::string name =
        tensor.name.empty() ? fmt::format("tensor_{}", batch.tensors.size()) : tensor.name;
    batch.notes.push_back(fmt::format(
        "{}: {}[{}], read by {} at {}",
        tensor.is_kept ? name : tensor.name + (tensor.name.empty() ? "" : ", ") + "too large to keep",
        info(tensor.tensor_copy.dtype).name, fmt::join(tensor.tensor_copy.shape, ", "), site.op,
        model_place(sites_.stack(site.stack))));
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

void ForwardMemory::find_rows(const OpCall& call, ReproCase& repro_case) const {
  const Birth& birth = repro_case.birth;
  if (!indices_ || birth.step != start_.step || birth.shape.empty() ||
      repro_case.source != ReproCase::Source::kOp)
    return;
  // A weight, or its gradient, may have as many rows by chance.
  const bool is_by_row =
      call.moment.phase == Phase::kForward
          ? !is_over_ && !std::ranges::all_of(call.inputs,
                                              [](const Operand& input) {
                                                return input.storage == nullptr || input.storage->weight;
                                              })
          : call.moment.phase == Phase::kBackward && call.op.is(op_flag::kElementwise);
  // A layer takes the tokens of all sequences as one matrix, and a loss may leave out one of each.
  const int64_t count = std::ssize(*indices_);
  const auto has_as_many_tokens = [&](const Tensor& tensor) {
    const Shape& shape = tensor.tensor_copy.shape;
    return birth.shape.size() <= 2 && shape.size() > 1 && shape[0] == count &&
           (birth.shape[0] == count * shape[1] || birth.shape[0] == count * (shape[1] - 1));
  };
  if (!is_by_row || (birth.shape[0] != count && std::ranges::none_of(tensors(), has_as_many_tokens))) return;
  for (const Operand& output : call.outputs) {
    if (!repro_case.rows.empty() || !std::ranges::equal(output.view.shape, birth.shape)) continue;
    repro_case.rows = bad_rows(output.view, count, class_of(birth.value));
    repro_case.indices = indices_;
  }
}

void ForwardMemory::find_rows_in_batch(int64_t step, ReproCase& repro_case) {
  const Birth& birth = repro_case.birth;
  const bool is_computed_in_pass = birth.kind != BirthKind::kExternal && birth.sequence >= start_.sequence;
  if (!indices_ || step != start_.step || is_computed_in_pass || !repro_case.rows.empty()) return;
  for (const Tensor& tensor : tensors()) {
    const TensorCopy& copy = tensor.tensor_copy;
    if (!tensor.is_kept || copy.shape[0] != std::ssize(*indices_)) continue;
    repro_case.rows =
        bad_rows({copy.bytes.data(), copy.dtype, copy.shape}, copy.shape[0], class_of(birth.value));
    if (repro_case.rows.empty()) continue;
    repro_case.indices = indices_;
    repro_case.batch = batch_of(step);
    return;
  }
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
