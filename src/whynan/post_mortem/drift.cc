#include "whynan/post_mortem/drift.h"

#include <unordered_map>

#include "whynan/base/thresholds.h"
#include "whynan/base/words.h"

namespace whynan::post_mortem {
namespace {

// The start of the last steep stretch, if that has most of the growth; or else of all growth.
size_t start_of_growth(const std::vector<double>& size) {
  size_t first = size.size() - 1;
  while (first > 0 && size[first - 1] > 0 && size[first] > threshold::kSteadyWeight * size[first - 1])
    --first;
  if (size.back() / size[first] > std::max(threshold::kDriftedWeight, size[first] / size[0])) return first;
  first = size.size() - 2;
  while (size[first] > threshold::kSteadyWeight * size[0] || size[first] == 0) --first;
  return first;
}

}  // namespace

std::vector<Grown> find_drift(std::span<const Saved* const> finite) {
  if (finite.size() < 2) return {};
  // A checkpoint that is one file may have any name, such as one with its score.
  const auto identity = [](const Saved& saved, const TensorRow& row) {
    return identity_of(saved.files->files.size() == 1 ? "" : row.file, row.name);
  };
  std::unordered_map<std::string, std::vector<double>> sizes;
  for (size_t at = 0; at < finite.size(); ++at) {
    for (const TensorRow* row : finite[at]->rows) {
      std::vector<double>& size = sizes[identity(*finite[at], *row)];
      size.resize(finite.size());
      size[at] = std::max(size[at], row->health.largest);
    }
  }
  std::vector<Grown> drifted;
  const size_t last = finite.size() - 1;
  for (const TensorRow* row : finite.back()->rows) {
    if (row->health.count < 2 || row->type.find("float") == std::string::npos) continue;
    const std::vector<double>& size = sizes[identity(*finite.back(), *row)];
    Grown grown{.row = row, .first = last - 1, .is_state = is_optimizer_state(row->file, row->name)};
    double least = grown.is_state ? threshold::kDriftedState : threshold::kDriftedFromZero;
    if (!grown.is_state && size[0] > 0 &&
        !mentions(row->name, {"bias", "lora", "adapter", "running", "moving"})) {
      least = threshold::kDriftedWeight;
      grown.first = start_of_growth(size);
      const auto ruined = std::ranges::find_if(size, [&](double value) {
        return value >= std::max(threshold::kRuinedSize, threshold::kRuinedGrowth * size[0]);
      });
      if (size[last] >= std::max(threshold::kRuinedSize, threshold::kRuinedGrowth * size[0]) &&
          mentions(row->name, {"weight", "kernel"}))
        grown.ruined = ruined - size.begin();
    }
    grown.from = size[grown.first];
    if (grown.from > 0 && grown.ratio() > least) drifted.push_back(grown);
  }
  std::ranges::stable_sort(drifted, {},
                           [](const Grown& grown) { return std::pair(grown.is_state, -grown.ratio()); });
  return drifted;
}

}  // namespace whynan::post_mortem
