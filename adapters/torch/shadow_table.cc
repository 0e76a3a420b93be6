#include "shadow_table.h"

#include <map>

#include "tensors.h"

namespace whynan::torch_adapter::shadow {

Table::Entry* Table::find(const at::Tensor& tensor) {
  const auto found = entries_.find(tensor.storage().unsafeGetStorageImpl());
  if (found == entries_.end()) return nullptr;
  Entry& entry = found->second;
  const bool is_same =
      entry.data == tensor.storage().data() &&
      entry.elements * c10::elementSize(entry.type) <= tensor.storage().nbytes() &&
      bytes_reached(*tensor.unsafeGetTensorImpl()) <= entry.elements * c10::elementSize(entry.type);
  if (is_same) return &entry;
  erase(found->first);
  return nullptr;
}

Table::Entry& Table::add(const at::Tensor& tensor, void* value) {
  forget(tensor);
  ++new_entries_;
  const c10::Storage& storage = tensor.storage();
  const c10::ScalarType type = element_type(tensor);
  const Entry entry{storage.getWeakStorageImpl(), storage.data(), type,
                    static_cast<int64_t>(storage.nbytes() / c10::elementSize(type)), value};
  return entries_.emplace(storage.unsafeGetStorageImpl(), entry).first->second;
}

void Table::erase(const c10::StorageImpl* storage) {
  // Out of the table first, since releasing a value may free leaves.
  const auto node = entries_.extract(storage);
  if (node.empty()) return;
  if (node.mapped().leaf != nullptr) node.mapped().leaf->listed_as = nullptr;
  if (node.mapped().is_held) core->release(node.mapped().value);
}

void* Table::computed_value(const at::Tensor& tensor) {
  const Entry* entry = find(tensor);
  return entry != nullptr && entry->leaf == nullptr && entry->type == element_type(tensor) ? entry->value
                                                                                           : nullptr;
}

void* Table::leaf_for(Flat flat) {
  const uint8_t dtype = dtype_with_type(flat.type);
  const int64_t elements = flat.elements;
  return core->add_leaf(new Flat(std::move(flat)), dtype, elements);
}

void* Table::value_of(const at::Tensor& tensor) {
  if (const Entry* entry = find(tensor)) {
    if (entry->type != element_type(tensor)) return nullptr;
    core->hold(entry->value);
    return entry->value;
  }
  auto* leaf = new Flat(whole_storage_of(tensor));
  if (!leaf->storage.resizable()) leaf->borrowed = std::exchange(leaf->storage, {}).getWeakStorageImpl();
  void* value = core->add_leaf(leaf, dtype_with_type(leaf->type), leaf->elements);
  if (value == nullptr) return nullptr;
  add(tensor, value).leaf = leaf;
  leaf->listed_as = tensor.storage().unsafeGetStorageImpl();
  return value;
}

bool Table::before_write(const at::Tensor& tensor, bool keeps_value) {
  const Entry* known = find(tensor);
  if (known == nullptr ? !keeps_value : known->is_held) return true;
  if (!core->has_room_for_copy(static_cast<int64_t>(tensor.storage().nbytes()))) return false;
  if (known != nullptr) {
    core->hold(known->value);
  } else if (value_of(tensor) == nullptr) {
    return false;
  }
  Entry& entry = *find(tensor);
  entry.is_held = true;
  entry.leaf->storage = entry.leaf->tensor().clone().storage();
  entry.leaf->borrowed.reset();
  return true;
}

void Table::set(const at::Tensor& tensor, void* value, bool is_gradient) {
  Entry& entry = add(tensor, value);
  entry.is_held = true;
  entry.gradient_number = is_gradient ? ++gradients_ : 0;
}

void Table::prune(size_t least_new_entries) {
  constexpr size_t kLooksPerNewEntry = 16;
  if (new_entries_ < least_new_entries || new_entries_ * kLooksPerNewEntry < entries_.size()) return;
  new_entries_ = 0;
  std::vector<const c10::StorageImpl*> dead;
  for (const auto& [address, entry] : entries_) {
    if (entry.storage.expired()) dead.push_back(address);
  }
  for (const c10::StorageImpl* address : dead) erase(address);
}

void Table::take_gradients(std::vector<void*>& values, std::vector<void*>& flats) {
  std::map<uint64_t, const Entry*> in_order;
  for (auto& [address, entry] : entries_) {
    if (entry.gradient_number != 0) in_order[std::exchange(entry.gradient_number, 0)] = &entry;
  }
  for (const auto& [number, entry] : in_order) {
    c10::Storage storage(entry->storage.lock());
    if (!storage) continue;
    values.push_back(entry->value);
    flats.push_back(
        new Flat{.storage = std::move(storage), .type = entry->type, .elements = entry->elements});
  }
}

void Table::clear() {
  while (!entries_.empty()) erase(entries_.begin()->first);
}

}  // namespace whynan::torch_adapter::shadow
