#include "whynan/health/health.h"

#include <bit>
#include <limits>
#include <utility>

namespace whynan {
namespace {

// Sorts as the value does, even where the host has set denormals-are-zero.
std::pair<int64_t, int32_t> order(double value, int32_t remainder = 0) {
  const auto bits = std::bit_cast<int64_t>(value);
  return {bits < 0 ? -(bits & std::numeric_limits<int64_t>::max()) : bits, remainder};
}

double negate_keeping_zero(double value) { return order(value).first == 0 ? 0 : -value; }

void merge_range(const Health& a, const Health& b, Health& both) {
  const Health& lower = order(b.min, b.min_remainder) < order(a.min, a.min_remainder) ? b : a;
  const Health& higher = order(b.max, b.max_remainder) > order(a.max, a.max_remainder) ? b : a;
  both.min = lower.min;
  both.min_remainder = lower.min_remainder;
  both.max = higher.max;
  both.max_remainder = higher.max_remainder;
}

// The number of finite values, from whichever counts are known; negative if none are.
int64_t finite_count(const Health& health) {
  if (health.knows(Health::kSignCounts)) return health.finite();
  if (!health.knows(Health::kCount | Health::kNonFiniteCounts)) return -1;
  return health.count - health.nan - health.neg_inf - health.pos_inf;
}

void merge_moments(const Health& a, const Health& b, Health& both) {
  const int64_t in_a = finite_count(a);
  const int64_t in_b = finite_count(b);
  if (in_a < 0 || in_b < 0) {
    both.known &= ~Health::kMoments;
  } else if (in_a == 0 || in_b == 0) {
    const Health& only = in_a == 0 ? b : a;
    both.mean = only.mean;
    both.m2 = only.m2;
  } else {
    const long double gap = static_cast<long double>(b.mean) - a.mean;
    const long double share_of_b = static_cast<long double>(in_b) / static_cast<long double>(in_a + in_b);
    both.mean = static_cast<double>(a.mean + gap * share_of_b);
    both.m2 = a.m2 + b.m2 + gap * gap * share_of_b * static_cast<long double>(in_a);
  }
}

}  // namespace

double Health::variance() const {
  const int64_t values = finite_count(*this);
  if (values <= 0 || !knows(kMoments)) return std::numeric_limits<double>::quiet_NaN();
  return static_cast<double>(m2 / static_cast<long double>(values));
}

Health merge(const Health& a, const Health& b) {
  Health both;
  both.known = a.known & b.known;
  both.has_nan = a.has_nan || b.has_nan;
  both.has_pos_inf = a.has_pos_inf || b.has_pos_inf;
  both.has_neg_inf = a.has_neg_inf || b.has_neg_inf;
  both.count = a.count + b.count;
  both.largest = order(b.largest) > order(a.largest) ? b.largest : a.largest;
  both.nan = a.nan + b.nan;
  both.neg_inf = a.neg_inf + b.neg_inf;
  both.pos_inf = a.pos_inf + b.pos_inf;
  both.negative = a.negative + b.negative;
  both.zero = a.zero + b.zero;
  both.positive = a.positive + b.positive;
  both.subnormal = a.subnormal + b.subnormal;
  if (both.knows(Health::kRange)) merge_range(a, b, both);
  if (both.knows(Health::kMoments)) merge_moments(a, b, both);
  return both;
}

Health negate(const Health& health) {
  Health flipped = health;
  std::swap(flipped.has_neg_inf, flipped.has_pos_inf);
  std::swap(flipped.neg_inf, flipped.pos_inf);
  std::swap(flipped.negative, flipped.positive);
  flipped.min = negate_keeping_zero(health.max);
  flipped.max = negate_keeping_zero(health.min);
  flipped.min_remainder = -health.max_remainder;
  flipped.max_remainder = -health.min_remainder;
  flipped.mean = negate_keeping_zero(health.mean);
  return flipped;
}

}  // namespace whynan
