#pragma once

#include <unordered_map>
#include <utility>

#include "whynan/trace/reader.h"

// For analyses that follow values through all the events of a run.
namespace whynan {

// Streams one process of a stored, abridged or imported trace, with all its sites. Where events were thinned,
// `on_hole` gets the step of the last of them.
inline void walk_events(Trace& trace, const std::string& process, const EventHandler& handle,
                        const std::function<void(int64_t)>& on_hole = {}) {
  if (trace.replay) return trace.replay(handle);
  const Journal journal = unabridged(trace, process);
  read_events(trace, process, [&](const Record& record) {
    if (const auto* hole = std::get_if<Progress>(&record); hole != nullptr && on_hole) on_hole(hole->steps);
    const auto* event = std::get_if<Event>(&record);
    return event == nullptr || handle(journal, *event);
  });
}

// The largest finite magnitude, if it was recorded.
inline std::optional<double> largest_of(const Health& health) {
  if (health.knows(Health::kLargest)) return health.largest;
  if (!health.knows(Health::kRange)) return std::nullopt;
  return health.min > health.max ? 0 : std::max(-health.min, health.max);
}

// What is known of each storage. A trace does not say when one is freed, so those that no op has touched for
// long are forgotten: memory does not grow with the run.
template <class Facts>
class RecentValues {
 public:
  // The pointer lasts until the next `set`.
  Facts* find(ValueId id) {
    auto found = young_.find(id.storage);
    if (found == young_.end()) found = young_.insert(old_.extract(id.storage)).position;
    return found != young_.end() ? &found->second : nullptr;
  }

  void set(ValueId id, Facts facts) {
    if (young_.size() >= kGeneration) old_ = std::exchange(young_, {});
    young_.insert_or_assign(id.storage, std::move(facts));
  }

 private:
  static constexpr size_t kGeneration = 1 << 16;
  std::unordered_map<uint64_t, Facts> young_;
  std::unordered_map<uint64_t, Facts> old_;
};

}  // namespace whynan
