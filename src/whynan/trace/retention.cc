#include "whynan/trace/retention.h"

#include <algorithm>
#include <optional>
#include <vector>

namespace whynan {
namespace {

constexpr double kLeastSpike = 3;
// What leads up to a finding says more than what follows it.
constexpr uint64_t kAftermathCost = 8;

uint64_t distance_to_finding(const Stretch& stretch, std::span<const uint64_t> findings) {
  const auto next = std::lower_bound(findings.begin(), findings.end(), stretch.first_sequence);
  uint64_t distance = UINT64_MAX;
  if (next != findings.end()) distance = *next - std::min(*next, stretch.last_sequence);
  if (next != findings.begin())
    distance = std::min(distance, (stretch.first_sequence - next[-1]) * kAftermathCost);
  return distance;
}

// Takes those not yet wanted in the order of their cost, the older first among equals. Returns their bytes.
template <class Cost>
size_t want_cheapest(std::span<Stretch* const> stretches, size_t room, Cost cost) {
  std::vector<std::pair<double, size_t>> order;
  for (size_t index = 0; index < stretches.size(); ++index) {
    if (stretches[index]->is_wanted) continue;
    if (const std::optional<double> own = cost(*stretches[index])) order.emplace_back(*own, index);
  }
  std::sort(order.begin(), order.end());
  size_t taken = 0;
  for (const auto& [own, index] : order) {
    Stretch& stretch = *stretches[index];
    if (taken + stretch.bytes > room) break;
    stretch.is_wanted = true;
    taken += stretch.bytes;
  }
  return taken;
}

}  // namespace

void choose_stretches(std::span<Stretch* const> stretches, std::span<const uint64_t> findings, size_t room) {
  for (Stretch* stretch : stretches) stretch->is_wanted = false;
  const auto newest = [](const Stretch& one) { return -static_cast<double>(one.first_sequence); };
  const auto oldest = [](const Stretch& one) { return static_cast<double>(one.first_sequence); };
  const auto nearest = [&](const Stretch& one) {
    return static_cast<double>(distance_to_finding(one, findings));
  };
  const auto spikes = [](const Stretch& one) {
    return one.jump >= kLeastSpike ? std::optional(-one.jump) : std::nullopt;
  };
  const auto evenly = [](const Stretch& one) { return -static_cast<double>(one.rank); };

  const size_t part = room / 32;
  size_t taken = want_cheapest(stretches, 6 * part, newest);
  if (!findings.empty()) taken += want_cheapest(stretches, 8 * part, nearest);
  taken += want_cheapest(stretches, 3 * part, oldest);  // where two runs mostly part
  taken += want_cheapest(stretches, 3 * part, spikes);
  taken += want_cheapest(stretches, 8 * part, evenly);
  want_cheapest(stretches, 28 * part - taken, newest);
}

}  // namespace whynan
