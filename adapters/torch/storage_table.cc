#include "storage_table.h"

#include "tensors.h"

namespace whynan::torch_adapter {
namespace {

constexpr size_t kLeastEntriesKept = 1 << 15;

uint64_t key_of(const c10::StorageImpl* storage) { return reinterpret_cast<uintptr_t>(storage); }

}  // namespace

StorageTable::Entry* StorageTable::add_entry(const c10::StorageImpl* storage) {
  if (entries_.size() >= drop_at_) drop_old_entries();
  void* record = spare_record();
  return record != nullptr ? &entries_.insert(key_of(storage), {record}) : nullptr;
}

StorageTable::Entry* StorageTable::entry_for(const c10::StorageImpl* storage, const void* data, bool is_new) {
  Entry* entry = entries_.find(key_of(storage));
  if (entry == nullptr) {
    entry = add_entry(storage);
    if (entry == nullptr) return nullptr;
    is_new = true;
  }
  const uint32_t era = era_.load(std::memory_order_relaxed);
  if (!entry->is_pinned && (is_new || entry->data != data || entry->era != era))
    api->clear_storage(entry->record);
  entry->data = data;
  entry->era = era;
  entry->is_recent = true;
  return entry;
}

void* StorageTable::record_of(const c10::Storage& storage, bool is_new) {
  const Entry* entry = entry_for(storage.unsafeGetStorageImpl(), storage.data(), is_new);
  return entry != nullptr ? entry->record : nullptr;
}

void StorageTable::swap_records(const c10::Storage& storage, const c10::StorageImpl* other,
                                const void* other_data) {
  // Adding an entry may move the others.
  if (record_of(storage, false) == nullptr) return;
  Entry* second = entry_for(other, other_data, false);
  Entry* first = entries_.find(key_of(storage.unsafeGetStorageImpl()));
  if (first != nullptr && second != nullptr) std::swap(first->record, second->record);
}

void StorageTable::pin(const c10::Storage& storage) {
  if (!storage) return;
  Entry* entry = entries_.find(key_of(storage.unsafeGetStorageImpl()));
  if (entry == nullptr || std::exchange(entry->is_pinned, true)) return;
  if (pins_.size() >= unpin_at_) unpin_the_dead();
  pins_.push_back(storage.getWeakStorageImpl());
}

void* StorageTable::spare_record() {
  if (spare_records_.empty()) return api->new_storage();
  void* record = spare_records_.back();
  spare_records_.pop_back();
  return record;
}

void StorageTable::drop_old_entries() {
  entries_.keep_only([&](Entry& entry) {
    const bool is_kept = std::exchange(entry.is_recent, false) || entry.is_pinned;
    if (!is_kept) spare_records_.push_back(entry.record);
    return is_kept;
  });
  drop_at_ = entries_.size() + std::max(kLeastEntriesKept, entries_.size() / 2);
}

void StorageTable::unpin_the_dead() {
  std::erase_if(pins_, [&](const auto& pin) {
    if (!pin.expired()) return false;
    Entry& entry = *entries_.find(key_of(pin._unsafe_get_target()));
    api->clear_storage(entry.record);
    entry = {entry.record};
    return true;
  });
  unpin_at_ = pins_.size() + pins_.size() / 8 + 1;
}

}  // namespace whynan::torch_adapter
