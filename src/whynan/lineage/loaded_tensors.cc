#include "whynan/lineage/loaded_tensors.h"

#include <bit>
#include <ranges>

namespace whynan {
namespace {

constexpr size_t kMaxKnown = size_t{1} << 17U;

struct Reading {
  std::optional<FileEntry> entry;
  Shape shape;
};
thread_local Reading reading;

void give_names(Birth& birth, const FileEntry& entry) {
  birth.file = entry.file;
  birth.key = entry.key;
}

}  // namespace

LoadedTensors& LoadedTensors::instance() {
  static auto& tensors = *new LoadedTensors;
  return tensors;
}

std::vector<Birth> LoadedTensors::add(const Operand& tensor, const FileEntry& entry) {
  std::vector<Birth> named;
  if (tensor.storage->taint) {
    for (const OriginPtr& origin : tensor.storage->taint->contents(tensor).origins) {
      Birth& birth = origin->birth->record;
      if (birth.kind != BirthKind::kExternal || !birth.file.empty()) continue;
      give_names(birth, entry);
      named.push_back(birth);
    }
  }
  if (tensor.storage->scanned) return named;
  const std::lock_guard lock(mutex_);
  if (known_.size() >= kMaxKnown) known_.clear();
  // A multimap keeps equal keys in order, so the latest comes last.
  known_.emplace(tensor.storage, Known{tensor.offset, tensor.elements() * info(tensor.view.dtype).size,
                                       tensor.view.data, entry});
  return named;
}

void LoadedTensors::set_entry_being_read(std::optional<FileEntry> entry, Shape shape) {
  reading = {std::move(entry), std::move(shape)};
}

void LoadedTensors::name(const Operand& operand, LiveBirth& birth) const {
  if (birth.record.kind != BirthKind::kExternal) return;
  if (birth.loaded && reading.entry && std::ranges::equal(reading.shape, operand.view.shape))
    return give_names(birth.record, *reading.entry);
  const std::lock_guard lock(mutex_);
  const auto [first, last] = known_.equal_range(operand.storage);
  for (const auto& [storage, known] : std::ranges::subrange(first, last)) {
    // A record may have gone to another tensor since, and then the memory is elsewhere.
    const int64_t within = operand.offset - known.offset;
    if (within >= 0 && within < known.bytes &&
        std::bit_cast<uintptr_t>(known.data) + static_cast<uintptr_t>(within) ==
            std::bit_cast<uintptr_t>(operand.view.data))
      give_names(birth.record, known.entry);
  }
}

}  // namespace whynan
