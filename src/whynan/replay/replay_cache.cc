#include "whynan/replay/replay_cache.h"

#include <atomic>
#include <bit>

#include "whynan/record/c_api.h"

namespace whynan {
namespace {

using Clock = std::chrono::steady_clock;

// What a process may spend on calls that look like earlier ones.
constexpr auto kFreeTime = std::chrono::seconds(2);
constexpr int kShareOfTime = 50;
// After that, one in so many at most.
constexpr uint64_t kLeastPeriod = 64;
constexpr size_t kMaxOutcomes = 256;

std::atomic<Clock::rep> spent = 0;

bool has_time() {
  static const Clock::time_point first_asked = Clock::now();
  return Clock::duration(spent) < kFreeTime + (Clock::now() - first_asked) / kShareOfTime;
}

}  // namespace

std::optional<ReplayCache::Outcome> ReplayCache::stand_in_for(const Signature& looks) {
  const std::lock_guard lock(mutex_);
  start_ = Clock::now();
  const auto like = seen_.find(looks);
  if (like == seen_.end()) return std::nullopt;
  const uint64_t calls = ++like->second.calls;
  if (calls >= kLeastPeriod && std::has_single_bit(calls)) return std::nullopt;
  if (!like->second.outcome.is_plain && has_time()) return std::nullopt;
  return like->second.outcome;
}

void ReplayCache::remember(const Signature& looks, Outcome outcome) {
  const std::lock_guard lock(mutex_);
  if (seen_.size() == kMaxOutcomes) seen_.clear();
  const auto [like, is_new] = seen_.try_emplace(looks);
  like->second.outcome = std::move(outcome);
  if (!is_new) spent += (Clock::now() - start_).count();
}

void ReplayCache::count_as_unwatched() {
  whynan_api()->unwatched("compiled calls that were not replayed, as they looked like earlier ones", false);
}

}  // namespace whynan
