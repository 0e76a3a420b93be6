#include "whynan/record/repro/repro_cache.h"

#include <utility>

namespace whynan {
namespace {

constexpr int64_t kMaxShelfBytes = 3 * kMaxCaseBytes;
constexpr int64_t kSmallCaseBytes = int64_t{256} << 10U;
constexpr int64_t kMaxSiteBytes = 4 * kSmallCaseBytes;
constexpr int64_t kBirthsUntilRoutine = 3;
constexpr size_t kMaxOfOneStep = 64;
constexpr int64_t kStepsKept = 32;

int64_t footprint(const ReproCase& repro_case) {
  constexpr int64_t kOverhead = 4096;
  return repro_case.bytes() + kOverhead;
}

}  // namespace

int64_t ReproCache::wanted_bytes(uint32_t site) const {
  const auto found = sites_.find(site);
  const bool is_routine = found != sites_.end() && found->second.births >= kBirthsUntilRoutine;
  return is_routine ? kSmallCaseBytes : kMaxCaseBytes;
}

void ReproCache::count(SiteShelf& cache, int64_t bytes) {
  cache.bytes += bytes;
  bytes_ += bytes;
}

void ReproCache::add(ReproCase repro_case) {
  SiteShelf& cache = sites_[repro_case.birth.site];
  const Birth& birth = repro_case.birth;
  ++cache.births;
  count(cache, footprint(repro_case));
  // Any birth of this step may be the one that does harm; but a program that never trains has only one step.
  const bool is_crowded = cache.entries.size() >= kMaxOfOneStep;
  const auto is_old = [is_crowded, step = birth.step, sequence = birth.sequence](const auto& entry) {
    const Birth& other = entry.second.repro_case.birth;
    return is_crowded ? other.sequence != sequence : other.step != step;
  };
  const uint64_t id = birth.id;
  cache.entries.emplace(id, Entry{std::move(repro_case)});
  while (cache.bytes > kMaxSiteBytes && std::ranges::any_of(cache.entries, is_old)) drop_one(cache);
  make_room();
}

// The oldest that is no suspect, and the newest only as the last.
void ReproCache::drop_one(SiteShelf& cache) {
  const uint64_t newest = cache.entries.rbegin()->second.repro_case.birth.sequence;
  auto victim = std::ranges::find_if(cache.entries, [&](const auto& entry) {
    return !entry.second.is_suspect && entry.second.repro_case.birth.sequence != newest;
  });
  if (victim == cache.entries.end()) victim = cache.entries.begin();
  count(cache, -footprint(victim->second.repro_case));
  cache.entries.erase(victim);
}

void ReproCache::make_room() {
  while (bytes_ > kMaxShelfBytes) {
    drop_one(
        std::ranges::max_element(sites_, {}, [](const auto& site) { return site.second.bytes; })->second);
  }
}

const ReproCase* ReproCache::find(const Birth& birth) const {
  const auto cache = sites_.find(birth.site);
  if (cache == sites_.end()) return nullptr;
  const auto entry = cache->second.entries.find(birth.id);
  return entry == cache->second.entries.end() ? nullptr : &entry->second.repro_case;
}

ReproCase* ReproCache::suspect(const Birth& birth) {
  has_suspects_ = true;
  if (find(birth) == nullptr) return nullptr;
  Entry& entry = sites_.at(birth.site).entries.at(birth.id);
  return std::exchange(entry.is_suspect, true) ? nullptr : &entry.repro_case;
}

void ReproCache::age(int64_t step) {
  if (bytes_ <= kSmallCaseBytes) return;
  for (auto& site : sites_) {
    SiteShelf& cache = site.second;
    if (cache.bytes <= kSmallCaseBytes) continue;
    std::erase_if(cache.entries, [&](const auto& entry) {
      const ReproCase& repro_case = entry.second.repro_case;
      // As a loss scaler's overflows are. A bad value in a data set may wait for any number of steps.
      const bool is_stale = entry.second.is_suspect && repro_case.birth.kind == BirthKind::kOverflow &&
                            repro_case.bytes() > kSmallCaseBytes &&
                            repro_case.birth.step.value_or(0) + kStepsKept < step;
      if (is_stale) count(cache, -footprint(repro_case));
      return is_stale;
    });
  }
}

}  // namespace whynan
