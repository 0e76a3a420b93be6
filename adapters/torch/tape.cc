#include "tape.h"

#include <ATen/Context.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <cstring>

#include "tensors.h"

namespace whynan::torch_adapter {
namespace {

// A tensor that is written in place is saved first if it is small, or if the tape has read it and has room.
constexpr size_t kSmallBytes = size_t{16} << 10U;
constexpr size_t kLargeBytes = size_t{1} << 20U;
constexpr size_t kMaxBackupBytes = size_t{32} << 20U;

// A backward pass needs its forward pass, so a tape with a graph may grow further.
struct Limits {
  size_t ops;
  size_t kept_bytes;
  size_t lent_storages;  // a data loader's each keep a file open
};
constexpr Limits kWithoutGraph{size_t{1} << 14U, size_t{64} << 20U, 64};
constexpr Limits kWithGraph{size_t{1} << 18U, size_t{512} << 20U, 256};

const c10::Storage& storage_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage();
}

uint64_t address_key(const void* address) { return reinterpret_cast<uintptr_t>(address); }

bool writes_to(Role role) { return role == kWritten || role == kOut; }

}  // namespace

at::Generator generator_of(const Arguments& arguments) {
  std::optional<c10::Device> device;
  for (const c10::IValue& value : arguments.values) {
    if (value.isGenerator() && value.toGenerator().defined()) return value.toGenerator();
    if (value.isDevice()) device = value.toDevice();
    if (!device && value.isTensor() && value.toTensor().defined()) device = value.toTensor().device();
  }
  return at::globalContext().defaultGenerator(device.value_or(c10::kCPU));
}

bool Tape::can_hold(const Arguments& arguments) {
  bool can = true;
  for (const c10::IValue& value : arguments.values) {
    for_each_tensor(value, [&](const at::Tensor& tensor, uint32_t) { can = can && is_plain(tensor); });
    if (value.isDevice() && !value.toDevice().is_cpu() && !value.toDevice().is_cuda()) return false;
  }
  return can && (arguments.plan.is_built_in || !arguments.plan.writes);
}

Tape::Slot* Tape::find(const c10::Storage& storage) {
  const int64_t* index = slot_at_.find(address_key(storage.unsafeGetStorageImpl()));
  if (index == nullptr) return nullptr;
  Slot& slot = slots_[*index];
  // A held storage may have outgrown its backup, and the address of any other may have gone to another.
  const bool is_same =
      slot.held ? storage.nbytes() <= slot.bytes
                : slot.data == storage.data() && slot.bytes == storage.nbytes() && storage.resizable();
  return slot.is_current && is_same ? &slot : nullptr;
}

int64_t Tape::add_slot(const c10::Storage& storage, bool holds) {
  const auto index = static_cast<int64_t>(slots_.size());
  const uint64_t key = address_key(storage.unsafeGetStorageImpl());
  if (int64_t* earlier = slot_at_.find(key)) {
    slots_[std::exchange(*earlier, index)].is_current = false;
  } else {
    slot_at_.insert(key, index);
  }
  slots_.push_back({storage.unsafeGetStorageImpl(), storage.data(), storage.nbytes(), entries_.size()});
  if (holds) {
    slots_.back().held = storage;
    totals_.held_bytes += storage.nbytes();
    if (!storage.device().is_cpu() && storage.nbytes() >= kLargeBytes) large_held_on_device_.push_back(index);
  }
  return index;
}

int64_t Tape::slot_for(const c10::Storage& storage, bool reads) {
  Slot* slot = find(storage);
  if (slot == nullptr) slot = &slots_[add_slot(storage, true)];
  // Memory that is read before any op wrote it was filled by a kernel of the program's own, or by chance.
  if (slot->is_blank && reads) {
    const int64_t blank = slot - slots_.data();
    slot = &slots_[add_slot(storage, true)];
    slots_[blank].is_current = true;  // so that a replay hands on where it was allocated
  }
  slot->is_blank = false;
  slot->last_use = entries_.size();
  slot->was_read |= reads;
  return slot - slots_.data();
}

void Tape::retire(const at::Tensor& tensor) {
  const int64_t* index = slot_at_.find(address_key(storage_of(tensor).unsafeGetStorageImpl()));
  if (storage_of(tensor) && index != nullptr) slots_[*index].is_current = false;
}

Tape::Unsaved Tape::save_for_replay(const Arguments& arguments, bool is_taped, bool is_in_backward) {
  Unsaved unsaved = Unsaved::kNothing;
  arguments.for_each_written([&](const at::Tensor& tensor, uint32_t) {
    if (!is_plain(tensor)) return;
    Slot* slot = is_taped ? &slots_[slot_for(storage_of(tensor), false)] : find(storage_of(tensor));
    if (slot == nullptr || !slot->held || slot->is_written()) return;
    // A sum of gradients was finite, and a replay adds to it just as well if it starts from a later sum.
    const bool sums_gradients = is_in_backward && tensor.is_floating_point();
    if (is_taped && arguments.plan.updates_in_place && !sums_gradients) slot->was_read = true;
    if (slot->was_read) back_up(*slot);
    if (slot->was_read && !slot->has_backup())
      unsaved = std::max(unsaved, tensor.is_floating_point() ? Unsaved::kFloats : Unsaved::kIntegers);
  });
  return unsaved;
}

void Tape::note_arrival(const at::Tensor& tensor) {
  const c10::Storage& storage = storage_of(tensor);
  if (!storage || storage.resizable()) return;
  ++totals_.lent_storages;
  totals_.lent_bytes += tensor.nbytes();
}

size_t Tape::save(const void* data, size_t bytes) {
  backups_.insert(backups_.end(), static_cast<const char*>(data), static_cast<const char*>(data) + bytes);
  return backups_.size() - bytes;
}

void Tape::back_up(Slot& slot) {
  if (!slot.held || slot.held.nbytes() < slot.bytes || slot.is_written() || slot.has_backup()) return;
  if ((slot.bytes > kSmallBytes && !slot.was_read) || totals_.backup_bytes + slot.bytes > kMaxBackupBytes)
    return;
  totals_.backup_bytes += slot.bytes;
  if (slot.held.device().is_cpu()) {
    slot.host_backup = save(slot.held.data(), slot.bytes);
  } else {
    const OnlyKernels only_kernels;
    slot.device_backup = flat_tensor(slot.held, at::kByte).clone().storage();
  }
}

Tape::Preparation Tape::prepare(const Arguments& arguments) {
  // A kernel that adds to memory which nothing has written must find the same there in a replay.
  for (size_t index = 0; index < arguments.plan.input_flags.size(); ++index) {
    if (arguments.flags(index) != kWhynanMayKeep) continue;
    for_each_tensor(arguments.values[index], [&](const at::Tensor& tensor, uint32_t) {
      if (const Slot* slot = find(storage_of(tensor)); slot != nullptr && slot->is_blank)
        slot_for(storage_of(tensor), true);
    });
  }
  arguments.for_each_written(
      [&](const at::Tensor& tensor, uint32_t) { back_up(slots_[slot_for(storage_of(tensor), false)]); });
  if (!arguments.plan.is_random) return {};
  at::Generator generator = generator_of(arguments);
  const OnlyKernels only_kernels;
  const std::lock_guard lock(generator.mutex());
  return {generator.get_state()};
}

void Tape::encode(const at::Tensor& tensor, bool writes) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const auto type = static_cast<int64_t>(tensor.scalar_type());
  if (impl.is_wrapped_number()) {
    std::array<int64_t, 4> words{kNumber, type};
    std::memcpy(&words[2], impl.data(), impl.itemsize());
    words_.insert(words_.end(), words.begin(), words.end());
    return;
  }
  const int64_t index = slot_for(impl.unsafe_storage(), !writes);
  words_.insert(words_.end(), {kTensor, type, index, impl.storage_offset(), impl.dim()});
  words_.insert(words_.end(), impl.sizes().begin(), impl.sizes().end());
  words_.insert(words_.end(), impl.strides().begin(), impl.strides().end());
  Slot& slot = slots_[index];
  if (!writes || !slot.held || impl.numel() == 0) return;
  slot.written_begin = std::min(slot.written_begin, impl.storage_offset() * impl.itemsize());
  slot.written_end = std::max(slot.written_end, bytes_reached(impl));
  slot.written_type = tensor.scalar_type();
}

void Tape::encode(const c10::IValue& value, bool writes) {
  if (value.isTensor() && value.toTensor().defined()) return encode(value.toTensor(), writes);
  const Tag tag = !value.isList()                ? kValue
                  : value.isIntList()            ? kIntegers
                  : value.isTensorList()         ? kTensors
                  : value.isOptionalTensorList() ? kOptionalTensors
                                                 : kValue;
  words_.push_back(tag);
  if (tag == kValue) return values_.push_back(value);
  words_.push_back(std::ssize(value.toListRef()));
  for (const c10::IValue& item : value.toListRef()) {
    tag == kIntegers ? words_.push_back(item.toInt()) : encode(item, writes);
  }
}

void Tape::encode_result(const at::Tensor& tensor, const OpPlan& plan) {
  const Slot* slot = is_plain(tensor) ? find(storage_of(tensor)) : nullptr;
  if (!is_plain(tensor) || (slot != nullptr && slot->last_use == entries_.size()))
    return words_.push_back(kNoSlot);
  words_.push_back(add_slot(storage_of(tensor), false));
  slots_.back().was_blank = slots_.back().is_blank = plan.treatment == kWhynanAllocates;
  if (tensor.is_cpu() && !follows_host_results) return;
  slots_.back().made = storage_of(tensor).getWeakStorageImpl();
  slots_.back().made_type = tensor.scalar_type();
}

void Tape::append(const c10::OperatorHandle& op, const Arguments& arguments, Results results,
                  const CallFacts& facts, const Preparation& preparation) {
  const OpPlan& plan = arguments.plan;
  for (size_t index = 0; index < arguments.values.size(); ++index)
    encode(arguments.values[index], writes_to(arguments.role(index)));
  words_.push_back(std::ssize(results));
  if (plan.is_built_in) {
    for (const c10::IValue& result : results) {
      const size_t count = words_.size();
      words_.push_back(0);
      for_each_tensor(result, [&](const at::Tensor& tensor, uint32_t) { encode_result(tensor, plan); });
      words_[count] = static_cast<int64_t>(words_.size() - count - 1);
    }
  } else {
    // Another library's op may have side effects, so its results are kept in place of running it again.
    for (const c10::IValue& result : results) {
      bool is_readable = true;
      for_each_tensor(result, [&](const at::Tensor& tensor, uint32_t) {
        is_readable = is_readable && is_plain(tensor);
        if (is_plain(tensor) && !arguments.shares_input(tensor)) retire(tensor);
      });
      encode(is_readable ? result : c10::IValue(), false);
    }
  }
  if (facts.differentiable) {
    totals_.has_graph = true;
    note_leaves(arguments);
  }
  Entry& entry = entries_.emplace_back(Entry{op, &plan, facts, removed_ops});
  if (const at::Tensor& state = preparation.random_state; state.defined()) {
    entry.random_state = save(state.const_data_ptr(), state.nbytes());
    entry.random_bytes = state.nbytes();
  }
}

void Tape::note_leaves(const Arguments& arguments) {
  for (const c10::IValue& value : arguments.values) {
    for_each_tensor(value, [&](const at::Tensor& tensor, uint32_t) {
      if (const at::TensorBase* leaf = leaf_under(tensor)) note_leaf(*leaf);
    });
  }
}

void Tape::note_leaves_under(c10::ArrayRef<at::Tensor> roots) {
  c10::SmallVector<const torch::autograd::Node*, 64> waiting;
  FlatMap<bool> is_seen;
  const auto meet = [&](const torch::autograd::Node* node) {
    if (node == nullptr || is_seen.find(address_key(node)) != nullptr) return;
    is_seen.insert(address_key(node), true);
    waiting.push_back(node);
  };
  for (const at::Tensor& root : roots) meet(root.grad_fn().get());
  while (!waiting.empty()) {
    const torch::autograd::Node* node = waiting.pop_back_val();
    for (const torch::autograd::Edge& edge : node->next_edges()) meet(edge.function.get());
    if (node->num_outputs() > 0) continue;
    if (const auto* sum = dynamic_cast<const torch::autograd::AccumulateGrad*>(node))
      note_leaf(sum->variable);
  }
}

void Tape::note_leaf(const at::TensorBase& leaf) {
  if (is_leaf_.find(address_key(leaf.unsafeGetTensorImpl())) != nullptr) return;
  is_leaf_.insert(address_key(leaf.unsafeGetTensorImpl()), true);
  leaves_.emplace_back(leaf);
}

void Tape::clear() {
  entries_.clear();
  slots_.clear();
  slot_at_.clear();
  large_held_on_device_.clear();
  words_.clear();
  values_.clear();
  backups_.clear();
  leaves_.clear();
  is_leaf_.clear();
  totals_ = {};
}

bool Tape::is_full() {
  const Limits& limits = totals_.has_graph ? kWithGraph : kWithoutGraph;
  const size_t counted = totals_.held_bytes_counted;
  if (totals_.held_bytes > counted + std::max(counted / 8, limits.kept_bytes / 4)) {
    totals_.held_bytes_counted = totals_.held_bytes;
    totals_.orphaned_bytes = 0;
    for (const Slot& slot : slots_)
      totals_.orphaned_bytes += slot.held && slot.held.use_count() == 1 ? slot.bytes : 0;
  }
  return entries_.size() >= limits.ops || totals_.lent_storages >= limits.lent_storages ||
         std::max(totals_.orphaned_bytes, totals_.lent_bytes) + backups_.size() >= limits.kept_bytes;
}

bool Tape::holds_dropped_memory(bool for_certain) const {
  if (totals_.has_graph) return false;  // its backward pass will soon end it
  size_t bytes = 0;
  for (const int64_t index : large_held_on_device_)
    bytes += !for_certain || slots_[index].held.use_count() == 1 ? slots_[index].bytes : 0;
  return bytes >= kWithoutGraph.kept_bytes;
}

bool Tape::has_lost_memory() const {
  return std::any_of(slots_.begin(), slots_.end(),
                     [](const Slot& slot) { return slot.held && slot.bytes > 0 && slot.held.nbytes() == 0; });
}

bool Tape::covers(const at::Tensor& tensor) {
  const Slot* slot = find(storage_of(tensor));
  return slot != nullptr && (!slot->held || slot->has_backup());
}

std::vector<at::Tensor> Tape::written_parts() const {
  std::vector<at::Tensor> parts;
  for (const Slot& slot : slots_) {
    if (!slot.is_written() || !slot.is_current || slot.written_end > slot.held.nbytes()) continue;
    const size_t size = c10::elementSize(slot.written_type);
    const auto first = static_cast<int64_t>(slot.written_begin / size);
    const auto end = static_cast<int64_t>(slot.written_end / size);
    parts.push_back(tensor_on(slot.held, slot.written_type, {end - first}, {1}, first));
  }
  return parts;
}

std::vector<at::Tensor> Tape::live_results() const {
  std::vector<at::Tensor> results;
  for (const Slot& slot : slots_) {
    if (!slot.made || slot.is_blank || !slot.is_current) continue;
    if (auto storage = slot.made->lock())
      results.push_back(flat_tensor(c10::Storage(std::move(storage)), slot.made_type));
  }
  return results;
}

void Tape::list_nodes(std::vector<WhynanCall>& calls) const {
  for (const auto& entry : entries_) {
    if (entry.facts.first_new_node != entry.facts.end_new_node)
      calls.push_back(entry.facts.call_of(*entry.plan));
  }
}

}  // namespace whynan::torch_adapter
