#include "whynan/analysis/forecast/forecast.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "whynan/ops/op_rule.h"

namespace whynan {
namespace {

// A climb has stalled when a doubling takes this many times as long as the one before.
constexpr int64_t kPatience = 4;
constexpr int64_t kLeastPatience = 32;
// One that speeds up this much at once is a new climb.
constexpr int64_t kSpeedUp = 8;
// A rise of this many times the doublings of the one before is a jump, as when a mask first appears.
constexpr double kJump = 4;
constexpr double kSamplesToHalveUsual = 64;
constexpr double kLeastKeptRate = 0.7;
constexpr double kQuickening = 1.5;

// All in doublings. Healthy runs have spikes that pass, so a wide type needs more than a narrow one can give.
constexpr int kLeastDoublings = 4;
constexpr double kLeastExcess = 5;
constexpr double kLeastQuickeningExcess = 4;
constexpr double kSureExcess = 20;
constexpr double kLastRoom = 2;

constexpr double kStepsOfNotice = 20;
// Sites whose rate is this share of another's are part of the same growth.
constexpr double kLikeRate = 0.25;
constexpr int64_t kLeastSampleGap = 16;
constexpr double kSamplesOfNotice = 4;
constexpr int64_t kMaxWantedSteps = 128;
constexpr double kFarthestForecast = 1e15;

double rate_between(const Climb::Point& early, const Climb::Point& late) {
  return (std::log2(late.value) - std::log2(early.value)) / static_cast<double>(late.step - early.step);
}

bool is_imminent(const Climb& climb, double limit) {
  if (climb.last().value * std::exp2(kLastRoom) >= limit) return true;
  return climb.is_exponential() &&
         climb.steps_to(limit) <= kStepsOfNotice + static_cast<double>(climb.last_interval());
}

// It has come half of the way to the limit, or a third if it is still gaining speed.
bool is_runaway(const Climb& climb, double limit) {
  const double room = std::log2(limit / climb.last().value);
  return climb.is_exponential() &&
         climb.excess() >= std::min(kSureExcess, climb.speed_up() >= kQuickening ? room / 2 : room);
}

// Where growth first shows in one of these, it comes from a factor that the program sets, such as a
// temperature, and will likely stop.
bool applies_schedule(const std::string& op) {
  return op == "mul" || op == "full" || op == "fill" || op == "scalar_tensor" ||
         op_traits(op).is(op_flag::kDivides | op_flag::kIntroduces);
}

}  // namespace

void Climb::restart(Point point) {
  const double faded =
      usual_ * std::exp2(static_cast<double>(usual_samples_ - samples_) / kSamplesToHalveUsual);
  usual_ = std::max(faded, rung(0).value);
  usual_samples_ = samples_;
  rungs_[0] = start_ = point;
  count_ = 1;
  low_ = point.value / 4;
  high_ = point.value * 2;
  deadline_ = INT64_MAX;
}

bool Climb::move_to(Point point) {
  if (count_ == 0 || point.value < high_) {
    restart(point);
    return false;
  }
  const int64_t interval = point.step - rung(0).step;
  if (count_ == 1) {
    restart(last_);
  } else if (count_ > 2 && interval * kSpeedUp < interval_) {
    rungs_[1] = start_ = before_rung_;
    count_ = 2;
  }
  std::shift_right(rungs_.begin(), rungs_.end(), 1);
  rungs_[0] = point;
  count_ = std::min(count_ + 1, kRungs);
  before_rung_ = last_;
  deadline_ =
      point.step + std::max(kPatience * std::max(interval, count_ > 2 ? interval_ : 0), kLeastPatience);
  interval_ = interval;
  // Growth that swings may give back half of its doublings.
  low_ = std::min(point.value / 4, std::sqrt(point.value) * std::sqrt(start_.value));
  high_ = point.value * 2;

  return true;
}

double Climb::rate() const { return rate_between(rung(doublings() / 2), rung(0)); }

double Climb::speed_up() const { return rate() / rate_between(rung(doublings()), rung(doublings() / 2)); }

bool Climb::is_exponential() const { return speed_up() >= kLeastKeptRate; }

double Climb::excess() const {
  // A value that climbs from next to nothing is warming up.
  const double usual = std::max({usual_, start_.value, 1.0});
  const auto rise = [&](int back) { return std::log2(rung(back).value / rung(back + 1).value); };
  return rung(2).value > usual && rise(0) <= kJump * std::max(rise(1), 1.0) ? std::log2(rung(0).value / usual)
                                                                            : 0;
}

double Climb::steps_to(double limit) const {
  if (is_exponential()) return std::log2(limit / last_.value) / rate();
  return (limit - last_.value) / (rung(0).value - rung(1).value) * static_cast<double>(last_interval());
}

struct GrowthForecast::Climber {
  Site site;
  const Series* series = nullptr;

  [[nodiscard]] double end() const {
    const Climb& climb = series->climb;
    return static_cast<double>(climb.last().step) + climb.steps_to(info(series->peak.dtype).largest);
  }
};

void GrowthForecast::open(const Peak& peak) {
  if (peak.site >= series_.size()) series_.resize(size_t{peak.site} + 1);
  Series& series = series_[peak.site];
  if (peak.step < series.peak.step) return;
  series.is_open ? close(series) : open_.push_back(peak.site);
  series.peak = peak;
  series.is_open = true;
}

void GrowthForecast::look_ahead(Series& series) {
  const Peak& peak = series.peak;
  if (peak.largest <= series.highest) return;
  const double rise = std::log2(peak.largest / std::exchange(series.highest, peak.largest));
  const Climb::Point& before = series.climb.last();
  const int64_t gap = peak.step - before.step;
  if (before.value == 0 || gap < kLeastSampleGap || rise < 1) return;
  if (std::log2(info(peak.dtype).largest / peak.largest) > kSamplesOfNotice * rise) return;
  const Phase phase = site_of_(peak.site).phase;
  if (phase != Phase::kOptimizer && !is_scaled(series, phase))
    wants_steps_until_ = std::max(wants_steps_until_, peak.step + std::min(gap, kMaxWantedSteps) + 1);
}

void GrowthForecast::close(Series& series) {
  series.is_open = false;
  look_ahead(series);
  const Peak& peak = series.peak;
  if (peak.largest == 0 || !series.climb.add({peak.step, peak.largest}) || !is_alarming(series)) return;
  const double left = series.climb.steps_to(info(peak.dtype).largest);
  if (!leader_ || left < leader_->second) leader_ = {peak.site, left};
}

std::vector<GrowthForecast::Climber> GrowthForecast::climbing_with(const Series& leader) const {
  std::vector<Climber> climbers;
  for (const Series& series : series_) {
    const Climb& climb = series.climb;
    if (climb.doublings() < 2 ||
        climb.last().step < leader.climb.last().step - leader.climb.last_interval() ||
        climb.rate() < kLikeRate * leader.climb.rate())
      continue;
    Site site = site_of_(series.peak.site);
    if (!is_scaled(series, site.phase)) climbers.push_back({std::move(site), &series});
  }
  return climbers;
}

bool GrowthForecast::is_scaled(const Series& series, Phase phase) const {
  return has_scaler_ && (phase != Phase::kForward || series.peak.elements == 1);
}

bool GrowthForecast::is_alarming(const Series& series) const {
  const Climb& climb = series.climb;
  if (climb.doublings() < kLeastDoublings ||
      climb.excess() < (climb.speed_up() >= kQuickening ? kLeastQuickeningExcess : kLeastExcess))
    return false;
  const double limit = info(series.peak.dtype).largest;
  if (!is_imminent(climb, limit) && !is_runaway(climb, limit)) return false;
  const Phase phase = site_of_(series.peak.site).phase;
  return phase != Phase::kOptimizer && !is_scaled(series, phase);
}

std::optional<Alert> GrowthForecast::judge(const Series& leader) const {
  std::vector<Climber> climbers = climbing_with(leader);
  const auto source = std::find_if(climbers.begin(), climbers.end(), [](const Climber& climber) {
    return climber.site.phase == Phase::kForward;
  });
  if (source != climbers.end() && applies_schedule(source->site.op)) {
    const bool is_own_loss_scale =
        source->series->peak.elements == 1 && site_of_(leader.peak.site).phase == Phase::kBackward;
    if (is_own_loss_scale || !is_imminent(leader.climb, info(leader.peak.dtype).largest)) return std::nullopt;
  }

  // Small values rise in any run.
  std::erase_if(climbers, [](const Climber& climber) { return climber.series->climb.excess() <= 0; });
  const Climber last = *std::min_element(
      climbers.begin(), climbers.end(), [](const Climber& a, const Climber& b) { return a.end() < b.end(); });
  std::erase_if(climbers, [](const Climber& climber) { return climber.site.phase == Phase::kOptimizer; });
  const int64_t step = leader.climb.last().step;
  int64_t earliest = step;
  for (const Climber& climber : climbers) earliest = std::min(earliest, climber.series->climb.start().step);
  // Noise blurs each beginning. Of those that are close, the op that runs first feeds the others.
  const Climber& first = *std::find_if(climbers.begin(), climbers.end(), [&](const Climber& climber) {
    return climber.series->climb.start().step <= earliest + (step - earliest) / 4;
  });
  const Climb& climb = first.series->climb;
  return Alert{.kind = AlertKind::kGrowth,
               .site = first.site.id,
               .step = std::max(step, climb.last().step),
               .first_step = climb.start().step,
               .from = climb.start().value,
               .to = climb.last().value,
               .dtype = last.series->peak.dtype,
               .limit_site = last.site.id,
               .limit_step = std::max(
                   step + 1, static_cast<int64_t>(std::ceil(std::min(last.end(), kFarthestForecast))))};
}

std::optional<Alert> GrowthForecast::end_step() {
  for (const uint32_t site : open_) close(series_[site]);
  open_.clear();
  if (!leader_) return std::nullopt;
  const Series& leader = series_[std::exchange(leader_, std::nullopt)->first];
  // Events that come late may have brought it a further step.
  return is_alarming(leader) ? judge(leader) : std::nullopt;
}

}  // namespace whynan
