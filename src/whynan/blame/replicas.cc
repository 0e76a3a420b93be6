#include "whynan/blame/replicas.h"

#include <algorithm>

#include "whynan/base/thresholds.h"

namespace whynan {
namespace {

// One optimizer's hashes on two ranks, at one step.
using Pair = std::pair<const ParameterHashes*, const ParameterHashes*>;

std::vector<Pair> pair_up(const Journal& one, const Journal& other, const ParameterTable& table) {
  std::map<int64_t, Pair> by_step;
  const auto add = [&](const Journal& journal, const ParameterHashes* Pair::*side) {
    for (const ParameterHashes& hashes : journal.parameter_hashes) {
      if (hashes.optimizer == table.optimizer && hashes.weights.size() == table.parameters.size() &&
          hashes.gradients.size() == table.parameters.size())
        by_step[hashes.step].*side = &hashes;
    }
  };
  add(one, &Pair::first);
  add(other, &Pair::second);
  std::vector<Pair> pairs;
  for (const auto& [step, pair] : by_step) {
    if (pair.first != nullptr && pair.second != nullptr) pairs.push_back(pair);
  }
  return pairs;
}

std::optional<ReplicaDrift> drift_between(const Journal& one, const Journal& other,
                                          const ParameterTable& table) {
  const auto twin = other.parameter_tables.find(table.optimizer);
  const auto is_alike = [](const ParameterSummary& a, const ParameterSummary& b) {
    return a.name == b.name && a.elements == b.elements;
  };
  if (twin == other.parameter_tables.end() ||
      !std::ranges::equal(table.parameters, twin->second.parameters, is_alike))
    return std::nullopt;
  const std::vector<Pair> pairs = pair_up(one, other, table);
  if (pairs.size() < 3 || pairs.back().first->step - pairs[0].first->step < threshold::kLeastTrainingSteps)
    return std::nullopt;
  const bool began_alike = pairs[0].first->weights == pairs[0].second->weights;

  std::optional<ReplicaDrift> drift;
  int64_t affected = 0;
  for (size_t index = 0; index < table.parameters.size(); ++index) {
    const ParameterSummary& parameter = table.parameters[index];
    const auto agrees = [&](const Pair& pair) {
      return pair.first->weights[index] == pair.second->weights[index];
    };
    const auto shares_gradient = [&](const Pair& pair) {
      return pair.first->gradients[index] != 0 &&
             pair.first->gradients[index] == pair.second->gradients[index];
    };
    const auto last_alike = std::find_if(pairs.rbegin(), pairs.rend(), agrees);
    const bool shares_gradients = shares_gradient(pairs.back());
    // Local SGD and federated learning average the weights themselves, between steps.
    const bool is_replica =
        parameter.is_replicated || shares_gradients || (began_alike && !parameter.is_sharded);
    if (!is_replica || parameter.is_set_by_hand || last_alike - pairs.rbegin() < 2) continue;
    ++affected;
    // Each hash is of the weights that its step began with, so the step before had parted them.
    const int64_t step = std::max<int64_t>(last_alike.base()->first->step - 1, 0);
    if (drift && drift->symptom.step <= step) continue;
    drift = {&other,
             {.kind = SymptomKind::kReplicaDrift,
              .step = step,
              .name = parameter.name,
              .dtype = parameter.dtype,
              .parameters = std::ssize(table.parameters)},
             {},
             shares_gradients};
  }
  if (drift) drift->symptom.affected = affected;
  return drift;
}

}  // namespace

std::optional<ReplicaDrift> find_drift(const Trace& trace) {
  std::map<int64_t, const Journal*> by_rank;
  for (const auto& [process, journal] : trace.journals) {
    if (journal.process.ranks < 2 || journal.parameter_hashes.empty()) continue;
    // Two jobs, or two attempts at one, are not replicas of each other.
    if (!by_rank.emplace(journal.process.rank, &journal).second) return std::nullopt;
  }
  std::optional<ReplicaDrift> first;
  for (const auto& [rank, journal] : by_rank) {
    const Journal& lowest = *by_rank.begin()->second;
    if (journal == &lowest) continue;
    for (const auto& [optimizer, table] : lowest.parameter_tables) {
      const std::optional<ReplicaDrift> drift = drift_between(lowest, *journal, table);
      if (!drift) continue;
      if (!first) first = drift;
      first->ranks.push_back(rank);
      break;
    }
  }
  if (first) first->ranks.insert(first->ranks.begin(), by_rank.begin()->first);
  return first;
}

}  // namespace whynan
