#pragma once

#include <unordered_map>

#include "shadow_ops.h"

namespace whynan::torch_adapter::shadow {

inline const WhynanShadowApi* core = nullptr;

// Says which of the shadow's values each storage holds. Not thread-safe.
//
// A storage that no followed op has written is a leaf. The shadow refers to such memory without a copy, until
// the program is about to overwrite it.
class Table {
 public:
  // Null unless a followed op has written the tensor's storage.
  void* computed_value(const at::Tensor& tensor);
  // These give a value with a hold on it, or null. The first is for the whole storage.
  void* value_of(const at::Tensor& tensor);
  static void* leaf_for(Flat flat);

  // False if there was no room for a copy. With `keeps_value`, `value_of` still gives what it holds now.
  bool before_write(const at::Tensor& tensor, bool keeps_value);
  [[nodiscard]] bool has(const at::Tensor& tensor) { return find(tensor) != nullptr; }
  // Takes over the hold.
  void set(const at::Tensor& tensor, void* value, bool is_gradient);
  void forget(const at::Tensor& tensor) { erase(tensor.storage().unsafeGetStorageImpl()); }
  // For a leaf that is being freed.
  void unlist(const Flat& leaf) { entries_.erase(leaf.listed_as); }

  // Releases the values of dead storages, if that is worth a look at them all.
  void prune(size_t least_new_entries);
  // Those that backward passes have made since the last call, and that the program still has.
  void take_gradients(std::vector<void*>& values, std::vector<void*>& flats);
  void clear();

 private:
  struct Entry {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // so that no other gets its address
    const void* data = nullptr;
    c10::ScalarType type = c10::ScalarType::Undefined;
    int64_t elements = 0;
    void* value = nullptr;
    Flat* leaf = nullptr;
    bool is_held = false;  // a leaf is not, or it would keep its own storage alive
    uint64_t gradient_number = 0;
  };

  Entry* find(const at::Tensor& tensor);
  Entry& add(const at::Tensor& tensor, void* value);
  void erase(const c10::StorageImpl* storage);

  std::unordered_map<const c10::StorageImpl*, Entry> entries_;
  size_t new_entries_ = 0;
  uint64_t gradients_ = 0;
};

}  // namespace whynan::torch_adapter::shadow
