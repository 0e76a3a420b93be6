#include "whynan/capture/exhibit_shelf.h"

#include <utility>

namespace whynan {
namespace {

constexpr int64_t kMostShelfBytes = 3 * kMostExhibitBytes;
constexpr int64_t kSmallExhibitBytes = int64_t{256} << 10U;
constexpr int64_t kMostSiteBytes = 4 * kSmallExhibitBytes;
constexpr int64_t kBirthsUntilRoutine = 3;
constexpr size_t kMostOfOneStep = 64;
constexpr int64_t kStepsKept = 32;

int64_t footprint(const Exhibit& exhibit) {
  constexpr int64_t kOverhead = 4096;
  return exhibit.bytes() + kOverhead;
}

}  // namespace

int64_t ExhibitShelf::wanted_bytes(uint32_t site) const {
  const auto found = sites_.find(site);
  const bool is_routine = found != sites_.end() && found->second.births >= kBirthsUntilRoutine;
  return is_routine ? kSmallExhibitBytes : kMostExhibitBytes;
}

void ExhibitShelf::count(SiteShelf& shelf, int64_t bytes) {
  shelf.bytes += bytes;
  bytes_ += bytes;
}

void ExhibitShelf::add(Exhibit exhibit) {
  SiteShelf& shelf = sites_[exhibit.birth.site];
  const Birth& birth = exhibit.birth;
  ++shelf.births;
  count(shelf, footprint(exhibit));
  // Any birth of this step may be the one that does harm; but a program that never trains has only one step.
  const bool is_crowded = shelf.entries.size() >= kMostOfOneStep;
  const auto is_old = [is_crowded, step = birth.step, sequence = birth.sequence](const auto& entry) {
    const Birth& other = entry.second.exhibit.birth;
    return is_crowded ? other.sequence != sequence : other.step != step;
  };
  const uint64_t id = birth.id;
  shelf.entries.emplace(id, Entry{std::move(exhibit)});
  while (shelf.bytes > kMostSiteBytes && std::ranges::any_of(shelf.entries, is_old)) drop_one(shelf);
  make_room();
}

// The oldest that is no suspect, and the newest only as the last.
void ExhibitShelf::drop_one(SiteShelf& shelf) {
  const uint64_t newest = shelf.entries.rbegin()->second.exhibit.birth.sequence;
  auto victim = std::ranges::find_if(shelf.entries, [&](const auto& entry) {
    return !entry.second.is_suspect && entry.second.exhibit.birth.sequence != newest;
  });
  if (victim == shelf.entries.end()) victim = shelf.entries.begin();
  count(shelf, -footprint(victim->second.exhibit));
  shelf.entries.erase(victim);
}

void ExhibitShelf::make_room() {
  while (bytes_ > kMostShelfBytes) {
    drop_one(
        std::ranges::max_element(sites_, {}, [](const auto& site) { return site.second.bytes; })->second);
  }
}

const Exhibit* ExhibitShelf::find(const Birth& birth) const {
  const auto shelf = sites_.find(birth.site);
  if (shelf == sites_.end()) return nullptr;
  const auto entry = shelf->second.entries.find(birth.id);
  return entry == shelf->second.entries.end() ? nullptr : &entry->second.exhibit;
}

Exhibit* ExhibitShelf::suspect(const Birth& birth) {
  has_suspects_ = true;
  if (find(birth) == nullptr) return nullptr;
  Entry& entry = sites_.at(birth.site).entries.at(birth.id);
  return std::exchange(entry.is_suspect, true) ? nullptr : &entry.exhibit;
}

void ExhibitShelf::age(int64_t step) {
  if (bytes_ <= kSmallExhibitBytes) return;
  for (auto& site : sites_) {
    SiteShelf& shelf = site.second;
    if (shelf.bytes <= kSmallExhibitBytes) continue;
    std::erase_if(shelf.entries, [&](const auto& entry) {
      const Exhibit& exhibit = entry.second.exhibit;
      // As a loss scaler's overflows are. A bad value in a data set may wait for any number of steps.
      const bool is_stale = entry.second.is_suspect && exhibit.birth.kind == BirthKind::kOverflow &&
                            exhibit.bytes() > kSmallExhibitBytes &&
                            exhibit.birth.step.value_or(0) + kStepsKept < step;
      if (is_stale) count(shelf, -footprint(exhibit));
      return is_stale;
    });
  }
}

}  // namespace whynan
