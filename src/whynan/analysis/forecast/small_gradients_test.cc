#include "whynan/analysis/forecast/small_gradients.h"

#include <gtest/gtest.h>

#include <cmath>

namespace whynan {
namespace {

struct Backward {
  std::string op = "mm";
  DType dtype = DType::kFloat16;
  double largest = 1e-7;
  double input = 0;
  int64_t from_step = 3;
  int64_t gap = 1;
  double later_loss = 1;
};

std::optional<Alert> flush_in(const Backward& pass, int samples = 20) {
  FlushWatch watch([&](uint32_t id) {
    return id == 1 ? Site{id, id, "nll_loss"} : Site{id, id, "linear", Phase::kBackward, pass.op};
  });
  for (int64_t step = 0; step < samples * pass.gap; step += pass.gap) {
    const bool is_early = step < pass.from_step;
    watch.add({1, step, is_early ? 1 : pass.later_loss, DType::kFloat32, 1}, 0);
    watch.add({2, step, is_early ? 1 : pass.largest, pass.dtype, 256}, pass.input);
    if (const std::optional<Alert> alert = watch.end_step()) return alert;
  }
  return std::nullopt;
}

TEST(FlushWatch, FindsGradientsAtTheBottomOfTheirType) {
  const Alert alert = flush_in({}).value_or(Alert{});
  EXPECT_EQ(alert.site, 2);
  EXPECT_EQ(alert.first_step, 3);
  EXPECT_EQ(alert.step, 10);
  EXPECT_TRUE(flush_in({.op = "cast", .largest = 0, .input = 1e-9})) << "all of it";
  EXPECT_TRUE(flush_in({.op = "cast", .dtype = DType::kFloat8E4M3FN, .largest = 4e-3}));
  EXPECT_TRUE(flush_in({.gap = 512}, 4));
}

TEST(FlushWatch, IsQuietOnOtherSmallGradients) {
  EXPECT_FALSE(flush_in({.largest = 1e-5})) << "subnormal, and still of use";
  EXPECT_FALSE(flush_in({.dtype = DType::kBFloat16}));
  EXPECT_FALSE(flush_in({.dtype = DType::kFloat32, .largest = 1e-45}));
  EXPECT_FALSE(flush_in({.op = "cast", .largest = 0})) << "switched off";
  EXPECT_FALSE(flush_in({.op = "sum"})) << "a bias before a normalisation";
  EXPECT_FALSE(flush_in({.later_loss = 1e-4})) << "converged";
  EXPECT_FALSE(flush_in({}, 8)) << "too brief";
}

// The scaler halves the scale at each step that `skips`, and doubles it after `interval` good ones.
std::optional<Alert> fall_in(double scale, int interval, const std::function<bool(int, double)>& skips) {
  ScaleWatch watch;
  watch.add({0, scale, false});
  for (int step = 0, good = 0; step < 3000; ++step) {
    if (!skips(step, scale)) {
      if (++good % interval == 0) scale *= 2;
      continue;
    }
    if (const std::optional<Alert> alert = watch.add({step, scale, true})) return alert;
    scale /= 2;
    good = 0;
  }
  return std::nullopt;
}

TEST(ScaleWatch, WarnsBeforeTheScaleIsUsedUp) {
  const Alert alert =
      fall_in(65536, 2000, [](int step, double) { return step >= 100 && step % 10 == 0; }).value_or(Alert{});
  EXPECT_EQ(alert.first_step, 100);
  EXPECT_EQ(alert.to, 32);
  EXPECT_EQ(alert.limit_step, 270);
  EXPECT_TRUE(fall_in(65536, 8, [](int step, double scale) { return scale > std::exp2(17 - step / 100); }))
      << "with rises on the way";
}

TEST(ScaleWatch, IsQuietOnTheSearchAndOnRoutineSkips) {
  EXPECT_FALSE(fall_in(0x1p32, 50, [](int, double scale) { return scale > 4; }));
  EXPECT_FALSE(
      fall_in(65536, 2, [](int step, double scale) { return scale > (step % 7 == 0 ? 1024 : 8192); }));
  EXPECT_FALSE(
      fall_in(65536, 5, [](int step, double scale) { return scale > (step < 500 ? 0x1p30 : 0x1p12); }));
}

}  // namespace
}  // namespace whynan
