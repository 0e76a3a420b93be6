#include "whynan/analysis/diff/values.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

#include "whynan/analysis/event_walk.h"
#include "whynan/base/thresholds.h"
#include "whynan/health/masks.h"

namespace whynan::diff {
namespace {

// Sums in float32 and float64 lose some bits to their order; narrower types add up in float32.
constexpr double kWideEpsilon = 1e-6;
constexpr double kSummationLoss = 64;
// Twice what docs/health.md allows a mean or a variance.
constexpr double kMomentError = 2e-6;

bool is_flagged(const Output& output) { return output.flagged || output.health.has_non_finite(); }

// finfo.min differs from type to type, and becomes -inf in a narrower one.
bool is_limit(const Output& output) {
  const double largest = largest_of(output.health).value_or(0);
  return largest >= threshold::kSureMask || is_near_mask(largest, info(DType::kFloat16).largest) ||
         is_near_mask(largest, info(output.dtype).largest);
}

bool holds_mask(const Output& output) {
  const double largest = largest_of(output.health).value_or(0);
  if (!is_inexact(output.dtype)) return false;
  return output.health.has_neg_inf || holds_finite_mask(output.health, largest) ||
         (is_limit(output) && may_peak_below_zero(output.health, largest));
}

bool differs_in_class(const Output& a, const Output& b, bool forgives_masks) {
  const Health& x = a.health;
  const Health& y = b.health;
  if (!x.knows(Health::kFlags) || !y.knows(Health::kFlags)) {
    const auto knows = [](const Output& one) { return one.flagged || one.health.knows(Health::kFlags); };
    return knows(a) && knows(b) && is_flagged(a) != is_flagged(b);
  }
  if (x.has_nan != y.has_nan || x.has_pos_inf != y.has_pos_inf) return true;
  const bool has_counts = x.knows(Health::kNonFiniteCounts) && y.knows(Health::kNonFiniteCounts);
  if (has_counts && (x.nan != y.nan || x.pos_inf != y.pos_inf)) return true;
  return !forgives_masks && (x.has_neg_inf != y.has_neg_inf || (has_counts && x.neg_inf != y.neg_inf));
}

bool differs_in_shape(const Output& a, const Output& b) {
  const bool has_counts = a.health.knows(Health::kCount) && b.health.knows(Health::kCount);
  if (has_counts) return a.health.count != b.health.count;
  return a.shape && b.shape && element_count(*a.shape) != element_count(*b.shape);
}

void widen(Distance& result, double x, double y, double size) {
  if (x == y || !std::isfinite(x) || !std::isfinite(y)) return;
  result.kind = Distance::kApart;
  result.absolute = std::max(result.absolute, std::abs(x - y));
  result.relative = std::max(result.relative, std::abs(x - y) / std::max({size, std::abs(x), std::abs(y)}));
}

void compare_statistics(const Health& x, const Health& y, Distance& result) {
  const bool has_range = x.knows(Health::kRange) && y.knows(Health::kRange);
  if (result.is_masked) {
    // Only the top of the range is the program's own.
    if (!has_range || std::min(x.max, y.max) <= -info(DType::kFloat16).largest / 2) return;
    return widen(result, x.max, y.max, std::max(1.0, result.magnitude = std::abs(x.max)));
  }
  if (const auto one = largest_of(x), other = largest_of(y); one && other) {
    result.kind = Distance::kAlike;
    widen(result, *one, *other, result.magnitude = std::max(*one, *other));
  }
  if (has_range) {
    widen(result, x.min, y.min, result.magnitude);
    widen(result, x.max, y.max, result.magnitude);
  }
  if (!x.knows(Health::kMoments) || !y.knows(Health::kMoments)) return;
  const double one = std::sqrt(x.variance());
  const double other = std::sqrt(y.variance());
  const double size = std::max(std::abs(x.mean) + one, std::abs(y.mean) + other);
  if (std::abs(x.mean - y.mean) > kMomentError * size) widen(result, x.mean, y.mean, size);
  if (std::abs(one - other) > kMomentError * size) widen(result, one, other, size);
}

}  // namespace

Distance distance(const Output& a, const Output& b, DType coarsest) {
  Distance result{.has_hashes = a.hash && b.hash && a.dtype == b.dtype};
  const bool are_masks = holds_mask(a) && holds_mask(b);
  const bool is_equal_mask = a.dtype == b.dtype && a.health.has_neg_inf == b.health.has_neg_inf &&
                             info(coarsest).epsilon <= info(a.dtype).epsilon &&
                             !(is_limit(a) && is_limit(b) && largest_of(a.health) != largest_of(b.health));
  result.is_masked = are_masks && !is_equal_mask;
  if (differs_in_shape(a, b)) return {Distance::kShape};
  if (differs_in_class(a, b, result.is_masked)) return {Distance::kNonFinite};
  compare_statistics(a.health, b.health, result);
  if (result.is_masked && result.is_equal() && largest_of(a.health) != largest_of(b.health))
    result.kind = Distance::kApart;
  if (are_masks && !result.is_masked && !a.health.has_neg_inf) result.magnitude = 0;
  result.is_masked = are_masks;
  if (result.has_hashes && a.hash == b.hash) {
    result.kind = Distance::kIdentical;
  } else if (result.has_hashes && result.is_equal()) {
    // -0 is 0, and one NaN is as good as another.
    const bool is_constant = a.health.knows(Health::kRange) && a.health.min >= a.health.max &&
                             (a.health.finite() == 0 || !a.health.has_non_finite());
    result.kind = is_constant ? Distance::kAlike : Distance::kReordered;
  }
  return result;
}

Output only_largest(Output output) {
  if (const std::optional<double> largest = largest_of(output.health)) {
    output.health.largest = *largest;
    output.health.known = (output.health.known | Health::kLargest) & ~(Health::kRange | Health::kMoments);
  }
  return output;
}

double rounding_of(DType dtype) {
  const double epsilon = is_inexact(dtype) ? info(dtype).epsilon : 0;
  return epsilon < kWideEpsilon ? kSummationLoss * epsilon : epsilon;
}

DType coarser(DType a, DType b) { return rounding_of(a) >= rounding_of(b) ? a : b; }

std::string describe(const Output& output) {
  const Health& health = output.health;
  std::string text(info(output.dtype).name);
  if (output.shape) text += fmt::format("[{}]", fmt::join(*output.shape, ", "));
  const auto add_class = [&](bool has, int64_t count, std::string_view name) {
    if (has && health.knows(Health::kNonFiniteCounts)) text += fmt::format(", {} {}", count, name);
    if (has && !health.knows(Health::kNonFiniteCounts)) text += fmt::format(", with {}", name);
  };
  add_class(health.has_nan, health.nan, "NaN");
  add_class(health.has_pos_inf, health.pos_inf, "+inf");
  add_class(health.has_neg_inf, health.neg_inf, "-inf");
  if (output.flagged) text += ", not finite";
  if (health.knows(Health::kRange)) {
    if (health.min == health.max) return text + fmt::format(", {:.7g}", health.min);
    if (health.min > health.max) return text;
    text += fmt::format(", {:.6g} to {:.6g}", health.min, health.max);
    if (health.knows(Health::kMoments))
      text += fmt::format(", mean {:.6g}, std {:.6g}", health.mean, std::sqrt(health.variance()));
  } else if (health.knows(Health::kLargest)) {
    text += fmt::format(", largest {:.6g}", health.largest);
  }
  return text;
}

}  // namespace whynan::diff
