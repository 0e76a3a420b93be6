#include "whynan/blame/growth.h"

#include <gtest/gtest.h>

namespace whynan {
namespace {

// One series of magnitudes for each site, from site 1 and step 0. The fault is at the last step.
Growth growth_of(const std::vector<std::vector<double>>& sites, DType dtype = DType::kFloat32,
                 int64_t gap = 1) {
  GrowthTracker tracker;
  uint64_t sequence = 0;
  for (size_t step = 0; step < sites[0].size(); ++step) {
    for (uint32_t site = 1; site <= sites.size(); ++site) {
      const Health health{.known = Health::kChecked, .largest = sites[site - 1][step]};
      tracker.add(
          {++sequence, site, static_cast<int64_t>(step) * gap, {}, {{.dtype = dtype, .health = health}}});
    }
  }
  return tracker.growth_until((std::ssize(sites[0]) - 1) * gap).value_or(Growth{});
}

TEST(Growth, RunsFromTheLastQuietStepToTheOneBeforeTheFault) {
  const Growth growth = growth_of({{2, 3, 2.5, 10, 1e3, 1e6, 1e12, 1e30}});
  EXPECT_EQ(growth.site, 1);
  EXPECT_EQ(growth.first_step, 2);
  EXPECT_EQ(growth.last_step, 6);
  EXPECT_EQ(growth.from, 2.5);
  EXPECT_EQ(growth.to, 1e12);
  EXPECT_EQ(growth_of({{1, 1, 1, 1.01, 1.02, 1.03, 10, 1e3, 1e6, 1e9, 1e30}}).first_step, 5);
}

TEST(Growth, NamesTheSiteThatRoseFirst) {
  const std::vector<double> early = {1, 10, 1e2, 1e3, 1e4, 1e5, 1e6};
  const std::vector<double> late = {2, 1, 1e3, 1e6, 1e9, 1e12, 1e15};
  EXPECT_EQ(growth_of({late, early, early}).site, 2);
}

TEST(Growth, BearsGapsBetweenSteps) {
  const Growth growth = growth_of({{2, 2, 20, 200, 2e3, 2e4, 1e30}}, DType::kFloat32, 300);
  EXPECT_EQ(growth.first_step, 300);
  EXPECT_EQ(growth.last_step, 1500);
  EXPECT_EQ(growth_of({{1, 1, 1, 1e9, 1e30}}, DType::kFloat32, 300).site, 0) << "a spike";
  EXPECT_EQ(growth_of({{1, 1e2, 1e4, 1e6, 1e6, 1e30}}, DType::kFloat32, 300).site, 0) << "a plateau";
}

TEST(Growth, IsNotFoundInOtherRises) {
  EXPECT_EQ(growth_of({{1, 2, 3, 4, 5, 1e30}}).site, 0) << "a spike";
  EXPECT_EQ(growth_of({{1, 1, 1, 1, 1, 1, 1e9, 1e30}}).site, 0) << "a spike of two steps";
  EXPECT_EQ(growth_of({{1, 1e5, 1e10, 1e20}}).site, 0) << "too few steps";
  EXPECT_EQ(growth_of({{1e-12, 1e-9, 1e-6, 1e-3, 1, 2}}).site, 0) << "a warm-up";
  EXPECT_EQ(growth_of({{1, 1e2, 1e4, 1e6, 1e8, 1e4, 1e4}}).site, 0) << "a recovery";
  EXPECT_EQ(growth_of({{1, 1e2, 1e4, 1e6, 1e8, 1e9}}, DType::kInt64).site, 0) << "integers";
  std::vector<double> plateau = {1, 1e2, 1e4, 1e6};
  plateau.resize(60, 1e6);
  EXPECT_EQ(growth_of({plateau}).site, 0) << "a rise that ended long ago";
}

}  // namespace
}  // namespace whynan
