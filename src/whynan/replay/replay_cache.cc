#include "whynan/replay/replay_cache.h"

#include <bit>

#include "whynan/base/thresholds.h"
#include "whynan/health/scan.h"

namespace whynan {
namespace {

constexpr size_t kMaxOutcomes = 256;

bool is_scheduled(uint64_t call) {
  return call >= threshold::kFirstSampledCall &&
         (std::has_single_bit(call) || call % threshold::kLongestReplayPeriod == 0);
}

bool spend(int64_t& spent, int64_t cost, int64_t budget) {
  if (spent + cost > budget) return false;
  spent += cost;
  return true;
}

Health health_of_input(const ReplayCache::Input& input) {
  if (input.largest || !is_inexact(input.view.dtype)) return {.largest = input.largest.value_or(0)};
  return element_count(input.view.shape) <= threshold::kElementsToSummarise
             ? summarize(input.view, {.threads = 1})
             : check(input.view, {.threads = 1});
}

// A bit for each kind of value that may lie outside an op's domain.
uint32_t features_of(const Health& health) {
  uint32_t features = 0;
  for (const bool has :
       {health.has_nan, health.has_pos_inf, health.negative > 0, health.zero > 0,
        health.count > 0 && health.largest == 0, health.negative > 0 && health.positive == 0})
    features = 2 * features + (has ? 1 : 0);
  return features;
}

}  // namespace

void ReplayCache::count_ops(int64_t ops) {
  const std::lock_guard lock(mutex_);
  program_.ops = std::max(program_.ops, ops);
}

int64_t ReplayCache::cost_of(int64_t elements) const {
  return threshold::kOpsToStartReplay +
         program_.ops * (1 + (elements + program_.held_elements) / threshold::kElementsPerOp);
}

std::optional<ReplayCache::Outcome> ReplayCache::stand_in_for(const Signature& signature, int64_t elements) {
  const std::lock_guard lock(mutex_);
  const auto like = seen_.find(signature);
  if (like == seen_.end() || is_scheduled(++like->second.calls)) return std::nullopt;
  if (spend(spent_on_repeats_, cost_of(elements), threshold::kReplayBudget)) return std::nullopt;
  return like->second.outcome;
}

void ReplayCache::remember(const Signature& signature, Outcome outcome) {
  const std::lock_guard lock(mutex_);
  if (seen_.size() == kMaxOutcomes) seen_.clear();
  seen_[signature].outcome = std::move(outcome);
}

bool ReplayCache::is_spot_check_due(std::span<const Input> inputs, bool gives_non_finite) {
  if (program_.risk == Risk::kNone && !gives_non_finite) return false;
  const std::lock_guard lock(mutex_);
  ranges_.resize(std::max(ranges_.size(), inputs.size()));
  bool is_news = false;
  bool is_huge = false;
  bool is_bad = false;
  int64_t elements = 0;
  for (size_t index = 0; index < inputs.size(); ++index) {
    const Health health = health_of_input(inputs[index]);
    Range& range = ranges_[index];
    if (health.largest > threshold::kGrowthToReplay * range.largest) {
      range.largest = health.largest;
      is_news = true;
      is_huge = is_huge || health.largest > threshold::kHugeInput;
    }
    // What shrinks may be a divisor, as a temperature is.
    if (health.largest > 0 &&
        (range.least_largest == 0 || threshold::kGrowthToReplay * health.largest < range.least_largest))
      is_news = std::exchange(range.least_largest, health.largest) != 0 || is_news;
    const uint32_t features = range.features | features_of(health);
    is_news = std::exchange(range.features, features) != features || is_news;
    is_bad = is_bad || health.has_nan || health.has_pos_inf;
    elements += element_count(inputs[index].view.shape);
  }
  const int64_t cost = cost_of(elements);
  const bool is_rare = program_.risk != Risk::kCommon;
  // Without a sign of trouble, so costly a replay is not worth so small a chance.
  if (is_rare && cost > threshold::kReplayBudget) {
    if (!is_bad) return is_huge;
    is_news = is_huge;
  }
  const uint64_t call = ++(is_bad ? calls_with_bad_inputs_ : clean_calls_);
  if (is_news || call <= threshold::kFirstSpotChecks || is_scheduled(call)) return true;
  if (is_bad || has_hidden_nan_) return spend(spent_on_repeats_, cost, threshold::kReplayBudget);
  return spend(spent_on_spot_checks_, cost, is_rare ? threshold::kRareHarmBudget : threshold::kReplayBudget);
}

}  // namespace whynan
