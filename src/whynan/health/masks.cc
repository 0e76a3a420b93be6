#include "whynan/health/masks.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "whynan/base/thresholds.h"
#include "whynan/tensor/dtype.h"

namespace whynan {

bool is_type_limit(double magnitude) {
  constexpr std::array kTypes = {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64};
  return std::ranges::any_of(kTypes, [&](DType type) {
    return magnitude == info(type).largest || magnitude == info(type).largest / 2;
  });
}

bool is_mask_constant(double magnitude) {
  if (magnitude < threshold::kLeastMask * (1 - threshold::kMaskRounding)) return false;
  const double power = std::pow(10.0, std::round(std::log10(magnitude)));
  return is_type_limit(magnitude) || std::abs(magnitude / power - 1) < threshold::kMaskRounding;
}

bool is_near_mask(double magnitude, double mask) {
  return std::abs(magnitude / mask - 1) < threshold::kMaskDrift;
}

bool may_peak_below_zero(const Health& health, double largest) {
  return !health.knows(Health::kRange) || health.min <= -largest;
}

bool holds_finite_mask(const Health& health, double largest) {
  return may_peak_below_zero(health, largest) &&
         (largest >= threshold::kSureMask || is_mask_constant(largest));
}

bool is_zero_or_infinite(const Health& health) {
  if (health.has_nan) return false;
  if (health.knows(Health::kSignCounts)) return health.finite() == health.zero;
  return health.knows(Health::kLargest) && health.largest == 0;
}

bool is_partly_masked(const Health& health) {
  return health.has_neg_inf && !health.has_nan && !health.has_pos_inf && health.finite() > 0;
}

bool is_additive_mask(const Health& health) {
  return is_partly_masked(health) && is_zero_or_infinite(health);
}

bool has_mask_pattern(const Health& health) {
  return health.neg_inf > 1 && health.neg_inf >= health.count / threshold::kMaskedOneIn;
}

}  // namespace whynan
