#include "whynan/training/training_tracker.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace whynan {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using Tensor = TrainingTracker::Tensor;

const Tensor kBadLoss{.is_finite = false, .has_origins = true, .elements = 1};
const Tensor kBadGradient{
    .is_finite = false, .has_origins = true, .from_gradient = true, .rank = 1, .elements = 3};

class Training : public testing::Test {
 protected:
  // Begins a gradient of site 0, for weights with this content. Gives the harm of the round before.
  std::vector<SinkKind> begin_round(uint64_t content, const Tensor& weight = {}) {
    std::vector<SinkKind> kinds;
    for (const auto& harm : tracker.weights_seen(0, {&weight, 1}, content, 0)) kinds.push_back(harm.kind);
    tracker.gradient_began(0);
    return kinds;
  }

  int64_t steps_at_end() {
    EXPECT_THAT(tracker.no_gradient_follows(), IsEmpty());
    tracker.finish();
    return tracker.step();
  }

  std::vector<LossScale> scales;
  TrainingTracker tracker{[this](const LossScale& scale) { scales.push_back(scale); }};
};

TEST_F(Training, TheFirstOptimizerCountsUntilItIsFreed) {
  for (const uint64_t id : {1, 2, 2, 1, 2}) tracker.optimizer_stepped({id});
  EXPECT_EQ(tracker.step(), 2);
  tracker.optimizer_freed(1);
  tracker.optimizer_stepped({2});
  EXPECT_EQ(tracker.step(), 3);
}

TEST_F(Training, GatheredGradientsAreOneStep) {
  for (int gradient = 0; gradient < 7; ++gradient) tracker.optimizer_stepped({.id = 1, .rounds = 3});
  EXPECT_EQ(tracker.step(), 2);
}

TEST_F(Training, AGraphsStepIsOverOnlyWhenTheGraphIs) {
  tracker.optimizer_stepped({1}, true);
  EXPECT_EQ(tracker.step(), 0);
  tracker.graph_ended();
  tracker.scaler_skipped_optimizer(512, false);
  EXPECT_EQ(tracker.step(), 2);
  ASSERT_EQ(scales.size(), 1);
  EXPECT_EQ(scales[0].step, 1);
}

TEST_F(Training, AnOptimizersWritesAreNoUpdateByHand) {
  tracker.gradient_taken();
  tracker.parameter_written();
  tracker.optimizer_stepped({1});
  tracker.parameter_written();
  EXPECT_EQ(steps_at_end(), 1);
}

TEST_F(Training, WritesAfterOneGradientAreOneStep) {
  tracker.parameter_written();  // an initialiser
  for (int step = 0; step < 3; ++step) {
    tracker.forward_began();
    tracker.gradient_taken();
    for (int parameter = 0; parameter < 2; ++parameter) {
      tracker.parameter_written();
      EXPECT_EQ(tracker.step_of(Phase::kOptimizer), step);
      EXPECT_EQ(tracker.step_of(Phase::kForward), step + 1);
      tracker.forward_began();  // to log the parameter's norm
    }
  }
  EXPECT_EQ(steps_at_end(), 3);
}

TEST_F(Training, ALoopInAGraphCountsEachTurn) {
  tracker.gradient_taken();
  for (const int64_t node : {7, 8, 7, 8, 7, 8}) tracker.parameter_written(node);
  tracker.graph_ended();
  EXPECT_EQ(tracker.step(), 3);
}

TEST_F(Training, ADumpCountsTheUpdatesOfItsFirstVariable) {
  for (const int64_t variable : {0, 5, 0, 5}) {
    tracker.variable_updated(variable);
    tracker.forward_began();
  }
  EXPECT_EQ(steps_at_end(), 2);
}

TEST_F(Training, SitesThatTakeTurnsAreOneRound) {
  for (const int64_t site : {0, 1, 0, 1, 0, 1}) {
    tracker.gradient_began(site);
    tracker.gradient_ended(site, true);
  }
  EXPECT_EQ(steps_at_end(), 3);
}

TEST_F(Training, RoundsWithTheSameWeightsAreOneStep) {
  for (const uint64_t identity : {1, 1, 1, 2, 2, 2}) {
    tracker.weights_are(0, identity);
    tracker.gradient_began(0);
  }
  EXPECT_EQ(steps_at_end(), 2);
}

TEST_F(Training, ABadLossThatLeavesTheWeightsAloneWasSkipped) {
  begin_round(1);
  EXPECT_EQ(tracker.loss_seen(kBadLoss, 0, 0).size(), 1);
  tracker.tensor_tested(kBadLoss, 0);
  EXPECT_TRUE(tracker.is_undecided());
  EXPECT_THAT(begin_round(1), ElementsAre(SinkKind::kEscape));
  EXPECT_FALSE(tracker.is_undecided());
  EXPECT_EQ(tracker.step(), 0);
}

TEST_F(Training, ABadLossThatRuinsTheWeightsWasApplied) {
  begin_round(1);
  EXPECT_EQ(tracker.loss_seen(kBadLoss, 0, 0).size(), 1);
  EXPECT_THAT(begin_round(2, kBadGradient), ElementsAre(SinkKind::kLoss, SinkKind::kWeight));
  EXPECT_EQ(tracker.step(), 1);
}

TEST_F(Training, OnlyALargeFactorIsALossScale) {
  for (const double scale : {2, 1024}) {
    begin_round(1);
    EXPECT_THAT(tracker.loss_seen({}, scale, 0), IsEmpty());
    tracker.tensor_tested(kBadGradient, 0);
    EXPECT_THAT(begin_round(1), ElementsAre(scale == 2 ? SinkKind::kEscape : SinkKind::kGradient));
  }
  ASSERT_EQ(scales.size(), 1);
  EXPECT_EQ(scales[0].scale, 1024);
}

}  // namespace
}  // namespace whynan
