#include "whynan/health/masks.h"

#include <gtest/gtest.h>

#include <array>
#include <cfloat>
#include <cmath>
#include <vector>

#include "whynan/health/scan.h"

namespace whynan {
namespace {

Health summary_of_doubles(const std::vector<double>& values) {
  const std::array<int64_t, 1> shape{std::ssize(values)};
  return summarize({values.data(), DType::kFloat64, shape});
}

TEST(Masks, Constants) {
  // 9984 and 998244352 are 1e4 and 1e9 in bfloat16.
  for (const double mask : {1e4, 9984.0, 1e9, 998244352.0, 1e30, 65504.0, double{FLT_MAX} / 2, DBL_MAX})
    EXPECT_TRUE(is_mask_constant(mask)) << mask;
  // Loss scales are powers of two.
  for (const double other : {0.0, 1000.0, 9900.0, 32768.0, 65536.0, 2e5, 1.7e9, HUGE_VAL})
    EXPECT_FALSE(is_mask_constant(other)) << other;
  EXPECT_TRUE(is_type_limit(65504));
  EXPECT_FALSE(is_type_limit(1e9));
  EXPECT_TRUE(is_near_mask(1e4 + 30, 1e4));
  EXPECT_FALSE(is_near_mask(1.1e4, 1e4));
}

TEST(Masks, AFiniteMaskIsNegative) {
  EXPECT_TRUE(holds_finite_mask(summary_of_doubles({3, -1e9}), 1e9));
  EXPECT_TRUE(holds_finite_mask(summary_of_doubles({3, -2.4e38}), 2.4e38));
  EXPECT_FALSE(holds_finite_mask(summary_of_doubles({-3, 1e9}), 1e9));
  EXPECT_FALSE(holds_finite_mask(summary_of_doubles({3, -3.7e9}), 3.7e9));
  EXPECT_TRUE(holds_finite_mask({.known = Health::kChecked, .largest = 1e9}, 1e9));
}

TEST(Masks, Infinite) {
  EXPECT_TRUE(is_additive_mask(summary_of_doubles({0, -HUGE_VAL})));
  EXPECT_FALSE(is_additive_mask(summary_of_doubles({1, -HUGE_VAL})));
  EXPECT_TRUE(is_partly_masked(summary_of_doubles({1, -HUGE_VAL})));
  for (const double other : {-HUGE_VAL, HUGE_VAL, std::nan("")})
    EXPECT_FALSE(is_partly_masked(summary_of_doubles({other, -HUGE_VAL}))) << other;
  EXPECT_TRUE(is_zero_or_infinite(summary_of_doubles({0, HUGE_VAL})));
  EXPECT_FALSE(is_zero_or_infinite(summary_of_doubles({0, HUGE_VAL, std::nan("")})));
}

TEST(Masks, UnknownValuesAreNoZeros) {
  EXPECT_FALSE(is_zero_or_infinite({.known = Health::kFlags, .has_neg_inf = true}));
  EXPECT_FALSE(is_zero_or_infinite({.known = Health::kChecked, .has_neg_inf = true, .largest = 2}));
  EXPECT_TRUE(is_zero_or_infinite({.known = Health::kChecked, .has_neg_inf = true}));
}

TEST(Masks, APatternIsMoreThanAStray) {
  EXPECT_TRUE(has_mask_pattern({.count = 64, .neg_inf = 4}));
  EXPECT_FALSE(has_mask_pattern({.count = 64, .neg_inf = 3}));
  EXPECT_FALSE(has_mask_pattern({.count = 2, .neg_inf = 1}));
}

}  // namespace
}  // namespace whynan
