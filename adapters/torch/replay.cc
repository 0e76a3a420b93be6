#include "replay.h"

#include <ATen/ops/empty.h>

#include <cstring>
#include <unordered_set>

#include "hazards.h"
#include "rewind.h"
#include "sink_scan.h"
#include "tensors.h"

namespace whynan::torch_adapter {
namespace {

// A schema does not always say what its op writes. That is so only of small state, which is therefore copied.
constexpr size_t kMaxBytesCopiedAnyway = size_t{1} << 20U;
constexpr size_t kMaxDeviceBytesCopiedAnyway = size_t{16} << 20U;  // cuDNN's dropout state is among them

at::Tensor bytes_from(const char* data, size_t bytes) {
  at::Tensor tensor = at::empty({static_cast<int64_t>(bytes)}, at::kByte);
  std::copy_n(data, bytes, static_cast<char*>(tensor.mutable_data_ptr()));
  return tensor;
}

}  // namespace

class Replay {
 public:
  Replay(const Tape& tape, bool& seeks_hazard)
      : tape_(tape), seeks_hazard_(seeks_hazard), stand_ins_(tape.slots_.size()) {}
  Replay(const Replay&) = delete;
  Replay& operator=(const Replay&) = delete;
  ~Replay() {
    for (size_t slot = 0; slot < stand_ins_.size(); ++slot) release(slot);
  }

  void run() {
    for (size_t index = 0; index < tape_.entries_.size(); ++index) {
      run(tape_.entries_[index]);
      for (const size_t slot : std::exchange(used_, {})) {
        if (tape_.slots_[slot].last_use <= index) release(slot);
      }
    }
  }

 private:
  int64_t next() { return tape_.words_[word_++]; }

  c10::IntArrayRef next(int64_t count) {
    word_ += count;
    return {tape_.words_.data() + word_ - count, static_cast<size_t>(count)};
  }

  void trade_records(size_t slot) {
    const Tape::Slot& real = tape_.slots_[slot];
    const c10::Storage& stand_in = stand_ins_[slot];
    // A storage is gone if a stand-in has got its address.
    if (real.is_current && addresses_.count(real.address) == 0)
      swap_records(stand_in, real.address, real.held ? real.held.data() : real.data);
  }

  void stand_in_for(size_t slot, c10::Storage storage) {
    addresses_.insert(storage.unsafeGetStorageImpl());
    stand_ins_[slot] = std::move(storage);
  }

  void release(size_t slot) {
    if (stand_ins_[slot]) trade_records(slot);
    stand_ins_[slot] = {};
  }

  [[nodiscard]] c10::Storage as_it_was(const Tape::Slot& slot) const {
    TORCH_CHECK(slot.held && slot.held.nbytes() >= slot.bytes, "a tensor is gone");
    if (slot.host_backup) return bytes_from(tape_.backups_.data() + *slot.host_backup, slot.bytes).storage();
    if (slot.device_backup) return slot.device_backup;
    const size_t limit = slot.held.device().is_cpu() ? kMaxBytesCopiedAnyway : kMaxDeviceBytesCopiedAnyway;
    if (!slot.is_written() && slot.bytes > limit) return slot.held;
    c10::Storage copy = flat_tensor(slot.held, at::kByte).clone().storage();
    // What it held is lost. It was finite, and was probably much like what it holds now.
    if (slot.is_written() && c10::isFloatingType(slot.written_type))
      flat_tensor(copy, slot.written_type).nan_to_num_(0, 0, 0);
    return copy;
  }

  at::Tensor decode_tensor() {
    const auto type = static_cast<c10::ScalarType>(next());
    const auto slot = static_cast<size_t>(next());
    const int64_t offset = next();
    const int64_t rank = next();
    const c10::IntArrayRef sizes = next(rank);
    if (!stand_ins_[slot]) {
      stand_in_for(slot, as_it_was(tape_.slots_[slot]));
      if (!stand_ins_[slot].is_alias_of(tape_.slots_[slot].held)) clear_record(stand_ins_[slot]);
      trade_records(slot);
    }
    used_.push_back(slot);
    at::Tensor tensor = tensor_on(stand_ins_[slot], type, sizes, next(rank), offset);
    TORCH_CHECK(has_memory(*tensor.unsafeGetTensorImpl()), "a tensor is gone");
    return tensor;
  }

  at::Tensor decode_number() {
    at::Tensor number = at::empty({}, static_cast<c10::ScalarType>(next()));
    std::memcpy(number.mutable_data_ptr(), next(2).data(), number.nbytes());
    number.unsafeGetTensorImpl()->set_wrapped_number(true);
    return number;
  }

  c10::IValue decode() {
    const int64_t tag = next();
    if (tag == Tape::kValue) return tape_.values_[value_++];
    if (tag == Tape::kTensor) return decode_tensor();
    if (tag == Tape::kNumber) return decode_number();
    if (tag == Tape::kIntegers) return next(next());
    c10::impl::GenericList list(tag == Tape::kTensors ? c10::TypePtr(c10::TensorType::get())
                                                      : c10::TypePtr(c10::OptionalType::ofTensor()));
    for (int64_t left = next(); left > 0; --left) list.push_back(decode());
    return list;
  }

  // What no op wrote is still in the program's own tensor, if that lives.
  static void fill_if_blank(const Tape::Slot& slot, const c10::Storage& stand_in) {
    if (!slot.was_blank || !slot.made) return;
    const c10::Storage real(slot.made->lock());
    if (real && real.nbytes() == stand_in.nbytes())
      flat_tensor(stand_in, at::kByte).copy_(flat_tensor(real, at::kByte));
  }

  void bind(const c10::IValue& result) {
    const c10::IntArrayRef slots = next(next());
    size_t index = 0;
    for_each_tensor(result, [&](const at::Tensor& tensor, uint32_t) {
      const int64_t slot = slots.at(index++);
      if (slot == Tape::kNoSlot) return;
      // Later ops' layouts must fit.
      TORCH_CHECK(tensor.storage().nbytes() >= tape_.slots_[slot].bytes, "a result has another shape");
      fill_if_blank(tape_.slots_[slot], tensor.storage());
      stand_in_for(slot, tensor.storage());
      used_.push_back(slot);
    });
  }

  void call(const Tape::Entry& entry, const Arguments& arguments, torch::jit::Stack& stack) const {
    std::optional<Rewind> rewind;
    if (entry.random_bytes > 0) {
      // The program's own generator is borrowed only by an op that takes no other.
      at::Generator generator = generator_of(arguments);
      if (const auto place = entry.op.schema().argumentIndexWithName("generator"))
        stack[*place] = generator = generator.clone();
      rewind.emplace(generator, bytes_from(&tape_.backups_[entry.random_state], entry.random_bytes));
    }
    entry.op.callBoxed(&stack);
  }

  void run(const Tape::Entry& entry) {
    TORCH_CHECK(entry.plan->is_built_in || entry.removed_before == removed_ops, "an op may be gone");
    torch::jit::Stack stack;
    for (size_t left = entry.plan->roles.size(); left > 0; --left) stack.push_back(decode());
    const Arguments arguments{*entry.plan, {stack.begin(), stack.end()}};
    if (seeks_hazard_) seeks_hazard_ = are_sound(kWhynanAnyNonFinite, hazards_of(arguments));
    WatchedCall watched(entry.op, arguments, entry.facts);
    const int64_t results = next();
    if (entry.plan->is_built_in) {
      call(entry, arguments, stack);
      stack.resize(results);
      for (const c10::IValue& result : stack) bind(result);
      if (seeks_hazard_) seeks_hazard_ = are_sound(kWhynanAnyNonFinite, hazards_among(stack, *entry.plan));
    } else {
      stack.clear();
      for (int64_t left = results; left > 0; --left) stack.push_back(decode());
    }
    watched.finish(stack);
  }

  const Tape& tape_;
  bool& seeks_hazard_;
  std::vector<c10::Storage> stand_ins_;  // by slot, from its first use to its last
  std::vector<size_t> used_;             // by the present op
  std::unordered_set<const c10::StorageImpl*> addresses_;
  size_t word_ = 0;
  size_t value_ = 0;
};

bool replay(const Tape& tape, bool& seeks_hazard) try {
  const OnlyKernels only_kernels;
  Replay(tape, seeks_hazard).run();
  return true;
} catch (const std::exception& error) {
  const std::string_view message = error.what();
  const std::string what =
      "a replay that stopped early: " + std::string(message.substr(0, message.find('\n')));
  api->unwatched(what.c_str(), false);
  return false;
}

}  // namespace whynan::torch_adapter
