#include "whynan/training/loss_history.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "whynan/base/thresholds.h"

namespace whynan::training {
namespace {

double quantile_of(std::span<double> values, double share) {
  const auto place = values.begin() + std::lround(share * static_cast<double>(values.size() - 1));
  std::ranges::nth_element(values, place);
  return *place;
}

}  // namespace

void LossHistory::add(double loss) {
  if (latest_.size() == kKept) latest_.pop_front();
  latest_.push_back(loss);
  was_negative_ = was_negative_ || loss < 0;
  if (++count_ == 1) first_ = loss;
  if (count_ <= kFirstLosses) start_ = quantile(0.5);
}

double LossHistory::quantile(double share, size_t losses) const {
  std::array<double, kKept> values{};
  losses = std::min(losses, latest_.size());
  std::copy(latest_.end() - static_cast<ptrdiff_t>(losses), latest_.end(), values.begin());
  return quantile_of(std::span(values).first(losses), share);
}

bool LossHistory::is_jump(double loss) const {
  constexpr int64_t kLeastLosses = 10;
  // Makes the median deviation that of a normal distribution.
  constexpr double kToStandard = 1.4826;
  const auto is_near = [&](double earlier) { return loss <= threshold::kJumpOverHighest * earlier; };
  if (count_ < kLeastLosses || std::ranges::any_of(latest_, is_near)) return false;
  const double median = quantile(0.5);
  std::vector<double> deviations;
  for (const double earlier : latest_) deviations.push_back(std::abs(earlier - median));
  return loss - median > (threshold::kJumpOverMedian - 1) * std::abs(median) &&
         loss - median > threshold::kJumpInDeviations * kToStandard * quantile_of(deviations, 0.5);
}

void RiseWitness::restart(const Step& step) {
  forget_answers();
  if (step.sample == nullptr) return;
  sound_.assign(step.sample->before.begin(), step.sample->before.end());
  sound_step_ = step.number;
}

std::optional<RiseWitness::Answer> RiseWitness::ask(const Step& step, double rise) {
  if (step.slope.empty() || step.slope.size() != sound_.size() || sound_step_ == step.number || rise <= 0)
    return std::nullopt;
  const Sample& sample = *step.sample;
  double explained = 0;
  double variance = 0;  // from picking only some elements
  sample.for_each([&](const Parameter& parameter, size_t first) {
    const double weight = parameter.weight();
    for (size_t index = first; index < first + parameter.picked; ++index) {
      const double term = step.slope[index] * (sample.before[index] - sound_[index]);
      explained += weight * term;
      variance += weight * (weight - 1) * term * term;
    }
  });
  moved_share_ = sample.distance(sample.before, sound_) / sample.norm(sound_);
  const double margin = explained - threshold::kOwnShareOfRise * rise;
  const Answer answer = margin * margin < 4 * variance ? kUnknown : margin >= 0 ? kWeights : kTask;
  ++asked_;
  blamed_ += answer == kWeights ? 1 : 0;
  unknown_ += answer == kUnknown ? 1 : 0;
  return answer;
}

bool RiseWitness::blames_weights() const {
  // Of the count that tossing a coin would give.
  constexpr double kDeviations = 2.6;
  const auto known = static_cast<double>(asked_ - unknown_);
  return known > 0 && static_cast<double>(blamed_) >= (known + kDeviations * std::sqrt(known)) / 2;
}

bool RiseWitness::cannot_tell() const {
  return 2 * unknown_ > asked_ && moved_share_ >= threshold::kMovedShare;
}

}  // namespace whynan::training
