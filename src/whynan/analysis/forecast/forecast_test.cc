#include "whynan/analysis/forecast/forecast.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

namespace whynan {
namespace {

constexpr DType kFloat16 = DType::kFloat16;
constexpr DType kFloat32 = DType::kFloat32;

struct Curve {
  std::function<double(double step)> value;
  DType dtype = kFloat32;
  std::string op = "mm";
  Phase phase = Phase::kForward;
  int64_t elements = 64;
};

struct Course {
  std::optional<Alert> alert;
  std::optional<int64_t> overflow;
};

// The curves are sites from 1. `gap` gives the steps to the next sample.
Course follow(
    const std::vector<Curve>& curves, int64_t steps, bool has_scaler = false,
    const std::function<int64_t()>& gap = [] { return 1; }) {
  GrowthForecast forecast([&](uint32_t id) { return Site{id, id, curves[id - 1].op, curves[id - 1].phase}; });
  if (has_scaler) forecast.expect_scaled_gradients();
  Course course;
  for (int64_t step = 0, sample = 0; step < steps; ++step) {
    for (uint32_t site = 1; site <= curves.size(); ++site) {
      const Curve& curve = curves[site - 1];
      const double value = curve.value(static_cast<double>(step));
      if (value > info(curve.dtype).largest) return {course.alert, step};
      if (step == sample) forecast.add({site, step, value, curve.dtype, curve.elements});
    }
    if (step == sample) sample += gap();
    if (!course.alert) course.alert = forecast.end_step();
  }
  return course;
}

auto doubling(double rate, double onset = 0, double from = 2) {
  return [=](double step) { return from * std::exp2(rate * std::max(step - onset, 0.0)); };
}

TEST(Forecast, NamesWhereAndWhenItBeganAndWhereItEnds) {
  const Course course =
      follow({{doubling(0)}, {doubling(1, 105)}, {doubling(1, 100)}, {doubling(2, 104)}}, 1000);
  const Alert alert = course.alert.value_or(Alert{});
  EXPECT_EQ(alert.site, 3);
  EXPECT_EQ(alert.first_step, 100);
  EXPECT_EQ(alert.from, 2);
  EXPECT_EQ(alert.limit_site, 4);
  EXPECT_EQ(alert.limit_step, course.overflow);
}

TEST(Forecast, GivesTenStepsOfNoticeAtAnyRateThroughNoiseAndGaps) {
  int misdated = 0;
  for (unsigned seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    const DType dtype = seed % 2 == 0 ? kFloat32 : kFloat16;
    const double fastest = dtype == kFloat32 ? 6 : 0.4;
    const double rate = fastest * std::exp2(-std::uniform_real_distribution(0.0, 8.0)(random));
    const auto onset = static_cast<double>(random() % 500);
    std::lognormal_distribution noise(0.0, 0.2);
    const auto curve = [&](double step) { return doubling(rate, onset)(step) * noise(random); };
    // As at the sentinel level, a sample comes by the time that it has grown 4 times.
    const auto longest = static_cast<unsigned>(seed % 3 == 0 ? std::max(2 / rate, 1.0) : 1);
    const Course course = follow({{curve, dtype}}, 100'000, false, [&] { return 1 + random() % longest; });
    ASSERT_TRUE(course.alert && course.overflow) << seed;
    const Alert alert = course.alert.value_or(Alert{});
    const int64_t left = course.overflow.value_or(0) - alert.step;
    EXPECT_GE(left, 10) << seed;
    misdated += std::abs(static_cast<double>(alert.first_step) - onset) > 2 / rate + 2 ? 1 : 0;
    EXPECT_NEAR(alert.limit_step.value_or(0) - alert.step, left, left) << seed;
  }
  EXPECT_LE(misdated, 15) << "noise alone doubles now and then";
}

TEST(Forecast, DatesASuddenGrowthAfterASlowOne) {
  const auto curve = [](double step) { return (1 + step / 100) * doubling(1, 5000)(step); };
  EXPECT_NEAR(follow({{curve}}, 6000).alert.value_or(Alert{}).first_step, 5000, 1);
}

TEST(Forecast, AllowsForGrowthThatQuickens) {
  const Course course =
      follow({{[](double step) { return 7 * std::exp2(std::exp2(step / 20) / 16); }, kFloat16}}, 1000);
  EXPECT_LE(course.alert.value_or(Alert{.step = 1000}).step, course.overflow.value_or(0) - 20);
}

TEST(Forecast, FollowsGrowthThatSwings) {
  const auto curve = [](double step) { return doubling(0.3)(step) * std::abs(std::cos(step)); };
  const Course course = follow({{curve}}, 1000);
  EXPECT_LT(course.alert.value_or(Alert{.step = 1000}).step, course.overflow.value_or(0) - 10);
}

TEST(Forecast, WarnsOfALinearCreepOnlyNearTheLimit) {
  const Course course = follow({{[](double step) { return 1 + 10 * step; }, kFloat16}}, 10'000);
  const Alert alert = course.alert.value_or(Alert{});
  EXPECT_GT(alert.to, 16'000);
  EXPECT_EQ(alert.limit_step, course.overflow);
}

TEST(Forecast, IsQuietOnHealthyRises) {
  EXPECT_FALSE(follow({{[](double step) { return 1e3 * step; }}}, 1'000'000).alert) << "a sum";
  EXPECT_FALSE(follow({{[](double step) { return std::pow(step, 3); }}}, 100'000).alert) << "a cube";
  EXPECT_FALSE(
      follow({{[](double step) { return step < 500 ? 1 : std::pow(step - 499, 2); }}}, 100'000).alert);
  const auto warm_up = [](double step) { return std::min(doubling(1, 0, 1e-12)(step), 8.0); };
  EXPECT_FALSE(follow({{warm_up, kFloat16}}, 1000).alert);
  const auto spike = [](double step) { return std::exp2(std::max(14 - 2 * std::abs(step - 50), 0.0)); };
  EXPECT_FALSE(follow({{spike}}, 1000).alert);
  EXPECT_FALSE(follow({{[](double step) { return step < 20 ? 1 + step : 3e38; }}}, 1000).alert) << "a mask";
  EXPECT_FALSE(follow({{doubling(1), kFloat32, "add", Phase::kOptimizer}}, 60).alert);
}

TEST(Forecast, IsQuietOnWildNoise) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    std::mt19937 random(seed);
    const auto noise = [&](double) { return std::min(std::lognormal_distribution(0.0, 2.5)(random), 6e4); };
    const auto tail = [&](double) { return std::pow(std::uniform_real_distribution(1e-9, 1.0)(random), -3); };
    EXPECT_FALSE(follow({{noise, kFloat16}, {tail}}, 20'000).alert) << seed;
  }
}

TEST(Forecast, WaitsForAScheduleToComeClose) {
  const std::vector<Curve> annealed = {
      {doubling(0)}, {doubling(0.1), kFloat32, "div"}, {doubling(0.1), kFloat32, "log_softmax"}};
  EXPECT_FALSE(follow(annealed, 600).alert);
  const Course course = follow(annealed, 2000);
  EXPECT_LE(course.alert.value_or(Alert{.step = 2000}).step, course.overflow.value_or(0) - 10);
}

TEST(Forecast, LeavesScaledGradientsToTheirScaler) {
  const Curve gradient{doubling(0.5), kFloat16, "mm", Phase::kBackward};
  EXPECT_TRUE(follow({gradient}, 100).alert);
  EXPECT_FALSE(follow({gradient}, 100, true).alert);
  EXPECT_FALSE(follow({{doubling(0.5), kFloat32, "mul", Phase::kForward, 1}, gradient}, 100).alert)
      << "by hand";
  EXPECT_TRUE(follow({{doubling(0.5), kFloat16}}, 100, true).alert) << "an activation";
}

}  // namespace
}  // namespace whynan
