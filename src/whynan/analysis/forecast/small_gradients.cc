#include "whynan/analysis/forecast/small_gradients.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "whynan/ops/op_rule.h"

namespace whynan {
namespace {

// With its largest value at this many of the type's smallest steps, a third of a normal sample rounds to 0.
constexpr double kFlushedQuanta = 4;
constexpr int64_t kLeastFlushedElements = 16;
constexpr int64_t kFlushedSteps = 8;
// Where few steps are seen, fewer will do if they lie this far apart.
constexpr int64_t kFlushedSamples = 3;
constexpr int64_t kFlushedSpan = 100;
// Gradients are small by right once the loss has fallen this many times.
constexpr double kConverged = 100;

constexpr int64_t kGoodStepsToEndSearch = 4;
constexpr double kLowScale = 32;
constexpr double kLeastScaleFall = 256;

}  // namespace

void FlushWatch::learn(const Peak& peak) {
  if (peak.site >= uses_.size()) uses_.resize(size_t{peak.site} + 1);
  const Site site = site_of_(peak.site);
  const OpTraits op = op_traits(site.inner_op.empty() ? site.op : site.inner_op);
  Use& use = uses_[peak.site];
  if (site.phase != Phase::kBackward) {
    use = site.phase == Phase::kForward && !op.is(op_flag::kMoves) ? Use::kForward : Use::kNone;
    return;
  }
  // Other ops also give terms that do not matter, and sums that are 0 but for rounding.
  const bool is_narrow = info(peak.dtype).size <= 2;
  use = is_narrow && op.is(op_flag::kCasts)       ? Use::kNarrowCast
        : is_narrow && op.is(op_flag::kContracts) ? Use::kNarrowProduct
                                                  : Use::kBackward;
  if (use != Use::kBackward) gradients_.resize(uses_.size());
}

void FlushWatch::add_backward(Peak peak, Use use, double input) {
  if (recent_scalar_ > 0) {
    loss_ = std::exchange(recent_scalar_, 0);
    if (first_loss_ == 0) first_loss_ = loss_;
  }
  if (use == Use::kBackward || peak.elements < kLeastFlushedElements) return;
  if (use == Use::kNarrowCast && peak.largest == 0) peak.largest = input;
  Gradient& gradient = gradients_[peak.site];
  const bool is_open = gradient.peak.step > gradient.closed_step;
  if (peak.step <= gradient.closed_step || (is_open && peak.largest <= gradient.peak.largest)) return;
  if (!is_open) open_.push_back(peak.site);
  gradient.peak = peak;
}

std::optional<Alert> FlushWatch::end_step() {
  std::optional<Alert> alert;
  const bool has_converged = loss_ * kConverged < first_loss_;
  for (const uint32_t site : open_) {
    Gradient& gradient = gradients_[site];
    const Peak& peak = gradient.peak;
    gradient.closed_step = peak.step;
    // Nothing but zeros may be a branch that is switched off, or the last stage of a flush.
    if (peak.largest == 0) continue;
    const DTypeInfo& type = info(peak.dtype);
    if (has_converged || peak.largest > kFlushedQuanta * type.smallest_normal * type.epsilon) {
      gradient.flushed_steps = 0;
      continue;
    }
    if (gradient.flushed_steps++ == 0) gradient.first = {peak.step, peak.largest};
    const bool lasts = gradient.flushed_steps >=
                       (peak.step - gradient.first.step < kFlushedSpan ? kFlushedSteps : kFlushedSamples);
    if (alert || !lasts) continue;
    alert = {.kind = AlertKind::kFlushedGradients,
             .site = site,
             .step = peak.step,
             .first_step = gradient.first.step,
             .from = gradient.first.value,
             .to = peak.largest,
             .dtype = peak.dtype};
  }
  open_.clear();
  return alert;
}

std::optional<Alert> ScaleWatch::add(const LossScale& scale) {
  if (last_step_ && scale.step > *last_step_ + kGoodStepsToEndSearch) is_searching_ = false;
  last_step_ = scale.step;
  if (is_searching_ || !scale.skipped || !(scale.scale > 0)) return std::nullopt;
  if (scale.scale >= highest_.scale) highest_ = scale;
  if (scale.scale > kLowScale || scale.scale * kLeastScaleFall > highest_.scale) return std::nullopt;
  const double steps_to_halve =
      static_cast<double>(scale.step - highest_.step) / std::log2(highest_.scale / scale.scale);
  const double steps_left = std::ceil(steps_to_halve * (std::log2(scale.scale) + 1));
  return Alert{.kind = AlertKind::kFallingScale,
               .step = scale.step,
               .first_step = highest_.step,
               .from = highest_.scale,
               .to = scale.scale,
               .limit_step = scale.step + std::max<int64_t>(std::llround(steps_left), 1)};
}

}  // namespace whynan
