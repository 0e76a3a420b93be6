#pragma once

#include <c10/core/Storage.h>

#include <atomic>
#include <mutex>
#include <vector>

#include "flat_map.h"

namespace whynan::torch_adapter {

// Finds whynan's record of a storage by the storage's address.
//
// Torch does not say when a storage dies. A weak reference would tell, but it keeps a small block allocated
// between large ones, which fragments the program's heap by a third. So only a storage whose record matters
// is pinned that way. Any other counts as new when an op has just made it, or when its data is at another
// address.
class StorageTable {
 public:
  // Null if there is no memory for one.
  void* record_of(const c10::Storage& storage, bool is_new);
  // From now on the record is certain to be this storage's own.
  [[gnu::noinline]] void pin(const c10::Storage& storage);

  // The other storage may be gone.
  void swap_records(const c10::Storage& storage, const c10::StorageImpl* other, const void* other_data);
  // For when ops have run unseen, so that any address may have gone to another storage. Needs no lock.
  void forget_unpinned() { ++era_; }

  std::mutex mutex;  // for the caller to hold

 private:
  struct Entry {
    void* record = nullptr;
    const void* data = nullptr;
    uint32_t era = 0;
    bool is_pinned = false;
    bool is_recent = true;
  };

  [[gnu::noinline]] Entry* add_entry(const c10::StorageImpl* storage);
  Entry* entry_for(const c10::StorageImpl* storage, const void* data, bool is_new);
  void* spare_record();
  void drop_old_entries();
  void unpin_the_dead();

  FlatMap<Entry> entries_;
  std::atomic<uint32_t> era_ = 0;
  size_t drop_at_ = 0;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> pins_;
  size_t unpin_at_ = 0;
  std::vector<void*> spare_records_;  // never freed, since an op on another thread may still hold one
};

}  // namespace whynan::torch_adapter
