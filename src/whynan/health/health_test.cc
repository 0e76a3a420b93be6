#include "whynan/health/health.h"

#include <gtest/gtest.h>

#include "whynan/health/plain_loop_test.h"

namespace whynan {
namespace {

constexpr double kWideInf = std::numeric_limits<double>::infinity();

template <typename T>
Health summary_of(DType dtype, const std::vector<T>& values, int64_t begin, int64_t end) {
  const int64_t count = end - begin;
  return summarize({values.data() + begin, dtype, {&count, 1}});
}

TEST(Merge, GivesTheHealthOfTheWholeWhereverItIsCut) {
  const std::vector<double> values = {std::nan(""), -kWideInf, 1e-320, 0, -3, 1e300, -1e300, 2.5, kWideInf};
  const auto count = static_cast<int64_t>(values.size());
  for (int64_t cut = 0; cut <= count; ++cut) {
    const Health merged =
        merge(summary_of(DType::kFloat64, values, 0, cut), summary_of(DType::kFloat64, values, cut, count));
    testing::expect_summary(merged, testing::plain_loop(DType::kFloat64, values.data(), count));
  }
}

TEST(Merge, KeepsIntegersExact) {
  const std::vector<int64_t> values = {INT64_MAX - 1, INT64_MAX - 2};
  const Health merged =
      merge(summary_of(DType::kInt64, values, 0, 1), summary_of(DType::kInt64, values, 1, 2));
  EXPECT_EQ(std::pair(merged.min, merged.min_remainder), std::pair(0x1p63, -3));
  EXPECT_EQ(std::pair(merged.max, merged.max_remainder), std::pair(0x1p63, -2));
}

TEST(Merge, KnowsOnlyWhatBothKnow) {
  const double value = -2;
  const TensorView tensor{&value, DType::kFloat64};
  const Health merged = merge(check(tensor), summarize(tensor));
  EXPECT_EQ(merged.known, Health::kChecked);
  EXPECT_EQ(merged.count, 2);
  EXPECT_EQ(merged.largest, 2);
  EXPECT_TRUE(std::isnan(merged.variance()));
}

TEST(Negate, GivesTheHealthOfTheNegatedValues) {
  const std::vector<double> values = {-kWideInf, 0, 1, 5};
  const std::vector<double> negated = {kWideInf, 0, -1, -5};
  testing::expect_summary(negate(summary_of(DType::kFloat64, values, 0, 4)),
                          testing::plain_loop(DType::kFloat64, negated.data(), 4));
}

}  // namespace
}  // namespace whynan
