#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace whynan::torch_adapter {

// A hash table from non-zero words, with no allocation for each entry: every op makes several lookups.
template <class Value>
class FlatMap {
 public:
  [[nodiscard]] size_t size() const { return size_; }

  Value* find(uint64_t key) {
    Slot& slot = slot_for(key);
    return slot.key == key ? &slot.value : nullptr;
  }

  Value& insert(uint64_t key, Value value) {
    if (2 * (size_ + 1) > slots_.size()) rebuild(2 * slots_.size(), [](Value&) { return true; });
    ++size_;
    return (slot_for(key) = {key, std::move(value)}).value;
  }

  void clear() {
    // One long stretch must not make every later one pay for its table.
    slots_.assign(8 * size_ < slots_.size() ? std::max<size_t>(64, slots_.size() / 2) : slots_.size(),
                  Slot{});
    size_ = 0;
  }

  template <class Keep>
  void keep_only(Keep keep) {
    rebuild(slots_.size(), keep);
  }

 private:
  struct Slot {
    uint64_t key = 0;
    Value value{};
  };

  Slot& slot_for(uint64_t key) {
    for (size_t place = (key * 0x9E3779B97F4A7C15U) >> 32U;; ++place) {
      Slot& slot = slots_[place & (slots_.size() - 1)];
      if (slot.key == key || slot.key == 0) return slot;
    }
  }

  template <class Keep>
  void rebuild(size_t capacity, Keep keep) {
    std::vector<Slot> old = std::exchange(slots_, std::vector<Slot>(capacity));
    size_ = 0;
    for (Slot& slot : old) {
      if (slot.key == 0 || !keep(slot.value)) continue;
      slot_for(slot.key) = std::move(slot);
      ++size_;
    }
  }

  std::vector<Slot> slots_ = std::vector<Slot>(64);
  size_t size_ = 0;
};

}  // namespace whynan::torch_adapter
