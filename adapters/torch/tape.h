#pragma once

#include <ATen/core/Generator.h>

#include "flat_map.h"
#include "watched_call.h"

namespace whynan::torch_adapter {

// A stretch of ops in a form that can be run again, and the tensors that they took from outside it.
//
// It holds none of the stretch's own results, and its notes go to a few large blocks: see StorageTable. Views
// are not seen, so a tensor is noted as a layout on a storage. Not thread-safe.
class Tape {
 public:
  // What an op needs saved before it runs.
  struct Preparation {
    at::Tensor random_state;
  };

  // Whether `live_results` has those on the host too, which costs each op a little.
  static inline std::atomic<bool> follows_host_results = false;

  static bool can_hold(const Arguments& arguments);

  Preparation prepare(const Arguments& arguments);
  // Before an op that writes: saves what a replay would need, and says what there was no room for.
  enum class Unsaved : uint8_t { kNothing, kFloats, kIntegers };
  Unsaved save_for_replay(const Arguments& arguments, bool is_taped, bool is_in_backward);
  void append(const c10::OperatorHandle& op, const Arguments& arguments, Results results,
              const CallFacts& facts, const Preparation& preparation);
  // The tensor was written out of the tape's sight, so later ops read it as it is.
  void retire(const at::Tensor& tensor);
  void note_arrival(const at::Tensor& tensor);
  void note_leaves(const Arguments& arguments);
  // A graph may be older than the tape.
  void note_leaves_under(c10::ArrayRef<at::Tensor> roots);
  void clear();

  [[nodiscard]] bool is_empty() const { return entries_.empty(); }
  [[nodiscard]] size_t size() const { return entries_.size(); }
  // Whether it is so long, or keeps so much alive, that it has to end.
  bool is_full();
  // Whether it may keep much of a device's memory in use, such as a model that the program has dropped. If
  // not `for_certain`, all that it holds counts, since a Python object that is as good as dead holds a
  // storage too.
  [[nodiscard]] bool holds_dropped_memory(bool for_certain) const;
  // Whether something has taken the memory from under a tensor that it holds, as FSDP does.
  [[nodiscard]] bool has_lost_memory() const;
  // Whether a replay gives this tensor anew.
  bool covers(const at::Tensor& tensor);
  [[nodiscard]] const std::vector<at::Tensor>& leaves() const { return leaves_; }
  // What the ops wrote of tensors from outside, such as a model's buffers.
  [[nodiscard]] std::vector<at::Tensor> written_parts() const;
  // The whole storage of each result that is still alive.
  [[nodiscard]] std::vector<at::Tensor> live_results() const;
  // The ops that made derivative nodes, with no operands.
  void list_nodes(std::vector<WhynanCall>& calls) const;

 private:
  friend class Replay;

  enum Tag : int64_t { kValue, kTensor, kNumber, kIntegers, kTensors, kOptionalTensors };
  static constexpr int64_t kNoSlot = -1;

  // One storage, for as long as the tape knows all that is written to it.
  struct Slot {
    const c10::StorageImpl* address = nullptr;
    const void* data = nullptr;
    size_t bytes = 0;
    size_t last_use = 0;  // an entry
    c10::Storage held;    // unless an op on the tape made it
    // The result of an op on the tape. On the host, only with `follows_host_results`.
    std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> made;
    c10::ScalarType made_type = c10::ScalarType::Undefined;
    bool is_current = true;
    bool is_blank = false;  // allocated, and not yet written
    bool was_blank = false;
    bool was_read = false;
    // Of a held one: the bytes that were written, as what, and what it held before, where that was saved.
    size_t written_begin = SIZE_MAX;
    size_t written_end = 0;
    c10::ScalarType written_type = c10::ScalarType::Undefined;
    std::optional<size_t> host_backup;  // in backups_
    c10::Storage device_backup;

    [[nodiscard]] bool is_written() const { return written_end > 0; }
    [[nodiscard]] bool has_backup() const { return host_backup || device_backup; }
  };
  // Its arguments, and then the slot of each result, follow those of the one before in words_ and values_.
  struct Entry {
    c10::OperatorHandle op;
    const OpPlan* plan = nullptr;
    CallFacts facts;
    uint32_t removed_before = 0;  // see removed_ops
    size_t random_state = 0;      // in backups_
    size_t random_bytes = 0;
  };

  Slot* find(const c10::Storage& storage);
  int64_t add_slot(const c10::Storage& storage, bool holds);
  int64_t slot_for(const c10::Storage& storage, bool reads);
  void note_leaf(const at::TensorBase& leaf);
  void back_up(Slot& slot);
  size_t save(const void* data, size_t bytes);
  void encode(const c10::IValue& value, bool writes);
  void encode(const at::Tensor& tensor, bool writes);
  void encode_result(const at::Tensor& tensor, const OpPlan& plan);

  std::vector<Entry> entries_;
  std::vector<Slot> slots_;
  FlatMap<int64_t> slot_at_;
  std::vector<int64_t> large_held_on_device_;  // slots
  std::vector<int64_t> words_;
  std::vector<c10::IValue> values_;
  std::vector<char> backups_;
  std::vector<at::Tensor> leaves_;
  FlatMap<bool> is_leaf_;
  struct Totals {
    bool has_graph = false;
    size_t backup_bytes = 0;
    size_t held_bytes = 0;
    size_t held_bytes_counted = 0;
    size_t orphaned_bytes = 0;
    size_t lent_storages = 0;
    size_t lent_bytes = 0;
  } totals_;
};

// The generator that a random op draws from.
at::Generator generator_of(const Arguments& arguments);

}  // namespace whynan::torch_adapter
