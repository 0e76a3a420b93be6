#include "whynan/shadow/ranking.h"

#include <algorithm>
#include <limits>

#include "whynan/base/thresholds.h"

namespace whynan::shadow {

std::optional<Ranking> rank_by_error(size_t modules, const ErrorWith& error_with) {
  Ranking ranking;
  for (size_t module = 0; module < modules; ++module) {
    const std::optional<double> error = error_with({&module, 1});
    if (!error) return std::nullopt;
    ranking.order.push_back(module);
    ranking.errors.push_back(*error);
  }
  std::ranges::stable_sort(ranking.order, std::greater(),
                           [&](size_t module) { return ranking.errors[module]; });

  const auto error_keeping = [&](size_t kept) {
    return error_with(std::span(ranking.order).subspan(kept))
        .value_or(std::numeric_limits<double>::infinity());
  };
  ranking.error = error_keeping(0);
  size_t too_few = 0;
  ranking.kept = ranking.error <= threshold::kAdvisedError ? 0 : modules;
  while (too_few + 1 < ranking.kept) {
    // Few are the rule, so the search starts low.
    const size_t kept = std::min(2 * too_few + 1, (too_few + ranking.kept) / 2);
    (error_keeping(kept) <= threshold::kAdvisedError ? ranking.kept : too_few) = kept;
  }
  ranking.error_after = error_keeping(ranking.kept);
  return ranking;
}

}  // namespace whynan::shadow
