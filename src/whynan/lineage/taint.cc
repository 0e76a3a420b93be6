#include "whynan/lineage/taint.h"

#include <algorithm>
#include <utility>

#include "whynan/lineage/operand_values.h"

namespace whynan {

const OriginPtr& Labels::at(size_t element, ValueClass kind) const {
  if (element < slots.size() && slots[element] != 0) {
    const OriginPtr& origin = palette[slots[element] - 1];
    if (origin->value_class == kind) return origin;
  }
  return by_class[kind];
}

uint8_t Labels::slot_for(const OriginPtr& origin) {
  auto found = std::find(palette.rbegin(), palette.rend(), origin);
  if (found == palette.rend() && palette.size() == kMaxOrigins) {
    // A loop has filled the palette: an earlier birth at the same site stands for this one.
    found = std::find_if(palette.rbegin(), palette.rend(), [&](const OriginPtr& other) {
      return other->birth->record.site == origin->birth->record.site &&
             other->value_class == origin->value_class;
    });
    if (found == palette.rend()) *(found = palette.rbegin()) = origin;
  }
  if (found != palette.rend()) return static_cast<uint8_t>(palette.rend() - found);
  palette.push_back(origin);
  return static_cast<uint8_t>(palette.size());
}

void Taint::write(const Operand& written, const Labels& labels) {
  const bool covers = written.covers_storage();
  if (covers) labels_ = {};
  whole_ = covers && labels.slots.empty();
  if (!written.is_readable()) {
    const bool is_first = std::none_of(kBadClasses.begin(), kBadClasses.end(),
                                       [&](ValueClass kind) { return origin_of(kind) != nullptr; });
    if (covers || (is_first && written.storage->scanned)) counts_.emplace();
    if (!written.health.knows(Health::kNonFiniteCounts)) counts_.reset();
    for (const ValueClass kind : kBadClasses) {
      if (counts_) (*counts_)[kind] += count_of(written.health, kind);
    }
    health = written.health;
    for (const ValueClass kind : kBadClasses)
      labels_.by_class[kind] = either(labels.by_class[kind], labels_.by_class[kind]);
    return;
  }
  const auto clashes = [&](ValueClass kind) {
    const OriginPtr& old = labels_.by_class[kind];
    const OriginPtr& fresh = labels.by_class[kind];
    if (!fresh || covers) return false;
    // Unscanned elements may be of this class too.
    if (!old) return !written.storage->scanned;
    return !(old->is_deliberate_infinity() && fresh->is_deliberate_infinity());
  };
  if (labels.slots.empty() && labels_.slots.empty() &&
      std::none_of(kBadClasses.begin(), kBadClasses.end(), clashes)) {
    for (const ValueClass kind : kBadClasses) {
      if (labels.by_class[kind]) labels_.by_class[kind] = labels.by_class[kind];
    }
    return;
  }

  const int size = info(written.view.dtype).size;
  if (size != element_size_) labels_.slots.clear();
  element_size_ = size;
  labels_.slots.resize(static_cast<size_t>(written.storage_bytes / size));
  const std::vector<ValueClass> classes = classes_of(written.view, written.view.shape);
  const Origin* previous = nullptr;
  uint8_t slot = 0;
  walk(written.view, written.view.shape, [&](size_t position, int64_t offset) {
    if (classes[position] == kFinite) return true;
    const OriginPtr& origin = labels.at(position, classes[position]);
    if (origin.get() != previous) slot = origin ? labels_.slot_for(origin) : 0;
    previous = origin.get();
    labels_.slots.at(static_cast<size_t>((written.offset + offset) / size)) = slot;
    return true;
  });
}

void Taint::keep_one_origin_per_class() {
  for (const OriginPtr& origin : std::exchange(labels_.palette, {})) {
    OriginPtr& kept = labels_.by_class[origin->value_class];
    kept = either(kept, origin);
  }
  labels_.slots.clear();
  counts_.reset();
  health = {};
}

void Taint::give_up(const Operand& part) {
  if (!counts_ || part.covers_storage() || !part.health.knows(Health::kNonFiniteCounts)) return;
  for (const ValueClass kind : kBadClasses) {
    (*counts_)[kind] -= count_of(part.health, kind);
    if ((*counts_)[kind] == 0 && holds(part.health, kind)) labels_.by_class[kind] = nullptr;
  }
}

bool Taint::describes(const Operand& view) const { return whole_ && view.covers_storage(); }

const OriginPtr& Taint::origin_at(const Operand& view, int64_t offset, ValueClass kind) const {
  if (labels_.slots.empty()) return labels_.by_class[kind];
  return labels_.at(static_cast<size_t>((view.offset + offset) / element_size_), kind);
}

Taint::Contents Taint::contents(const Operand& view) const {
  Contents contents;
  const auto add = [&](const OriginPtr& origin, ValueClass kind) {
    const auto add_once = [](auto& list, const auto& item) {
      if (std::find(list.rbegin(), list.rend(), item) == list.rend()) list.push_back(item);
    };
    origin ? add_once(contents.origins, origin) : add_once(contents.unattributed, kind);
  };
  if (describes(view) && (view.is_readable() || !view.health.knows(Health::kFlags))) {
    for (const ValueClass kind : kBadClasses) {
      if (labels_.by_class[kind]) add(labels_.by_class[kind], kind);
    }
    return contents;
  }
  const Health found = check_of(view);
  if (labels_.slots.empty() || !found.has_non_finite() || !view.is_readable()) {
    for (const ValueClass kind : kBadClasses) {
      if (holds(found, kind)) add(labels_.by_class[kind], kind);
    }
    return contents;
  }
  const std::vector<ValueClass> classes = classes_of(view.view, view.view.shape);
  walk(view.view, view.view.shape, [&](size_t position, int64_t offset) {
    if (classes[position] != kFinite) add(origin_at(view, offset, classes[position]), classes[position]);
    return true;
  });
  return contents;
}

}  // namespace whynan
