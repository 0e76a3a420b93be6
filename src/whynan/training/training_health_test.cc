#include "whynan/training/training_health.h"

#include <gtest/gtest.h>

#include <random>
#include <set>

#include "whynan/trace/journal.h"

namespace whynan::training {
namespace {

// Gradient descent on the mean of (weight - target)^2, plus a floor that no weight can lower.
class Descent {
 public:
  explicit Descent(unsigned seed) : random_(seed), weights_(kSize) {
    for (double& weight : weights_) weight = 1 + normal_(random_) / 4;
  }

  void step(double rate, double floor) {
    std::vector<double> gradient(kSize);
    std::vector<double> after(kSize);
    double loss = floor;
    for (size_t index = 0; index < kSize; ++index) {
      const double error = weights_[index] + normal_(random_) / 10;
      loss += error * error / kSize;
      gradient[index] = 2 * error / kSize;
      after[index] = weights_[index] - rate * kSize * gradient[index];
    }
    health_.add_loss(loss, 1, 0);
    const Parameter parameter{1, "w", DType::kFloat64, kSize, kSize, {UpdateRule::kMomentum, rate}, true};
    const Sample sample{{&parameter, 1}, weights_, after, gradient, gradient};
    const bool is_sampled = health_.wants_sample(1);
    samples += is_sampled ? 1 : 0;
    health_.add_step(1, {.number = steps_++, .rate = rate, .sample = is_sampled ? &sample : nullptr}, 0,
                     false);
    weights_ = after;
  }

  const Journal& journal() {
    health_.settle();
    for (Record& record : health_.take_records()) journal_.add(std::move(record));
    return journal_;
  }

  int64_t samples = 0;

 private:
  static constexpr size_t kSize = 50;
  std::mt19937 random_;
  std::normal_distribution<double> normal_;
  std::vector<double> weights_;
  TrainingHealth health_;
  Journal journal_;
  int64_t steps_ = 0;
};

TEST(TrainingHealth, TheSameRiseIsAFindingOnlyIfTheUpdatesMadeIt) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    Descent unstable(seed);
    Descent harder(seed);
    const int64_t turn = 50 + 40 * int64_t{seed};
    for (int64_t step = 0; step < turn + 40; ++step) {
      unstable.step(step < turn ? 0.05 : 1.05, 0);
      harder.step(0.05, step < turn ? 0 : std::pow(1.2, step - turn));
    }
    EXPECT_TRUE(harder.journal().symptoms.empty()) << seed;
    const auto& found = unstable.journal().symptoms;
    ASSERT_TRUE(found.contains({SymptomKind::kDivergence, 0})) << seed;
    EXPECT_NEAR(found.at({SymptomKind::kDivergence, 0}).step, turn, 4) << seed;

    for (int step = 0; step < 400; ++step) unstable.step(0.05, 0);
    EXPECT_FALSE(unstable.journal().symptoms.contains({SymptomKind::kDivergence, 0})) << seed;
  }
}

TEST(TrainingHealth, ALongRunHasFewSamplesAndSummariesOfAllItsSteps) {
  constexpr int64_t kSteps = 50'000;
  Descent descent(0);
  for (int64_t step = 0; step < kSteps; ++step) descent.step(0.05, 0);
  EXPECT_LT(descent.samples, kSteps / 20);
  int64_t next = 0;
  for (const StepSummary& summary : descent.journal().step_summaries) {
    EXPECT_EQ(summary.step, next);
    next += summary.steps;
  }
  EXPECT_EQ(next, kSteps);
  EXPECT_LT(descent.journal().step_summaries.size(), 2500);
}

TEST(Picks, StayInsideAndMeetEveryColumn) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 500; ++trial) {
    const auto columns = static_cast<int64_t>(1 + random() % 24);
    const auto elements = static_cast<int64_t>(columns * (1 + random() % 100'000));
    const Picks picks = picks_of(elements, static_cast<int64_t>(1 + random() % 1000));
    EXPECT_LT((picks.count - 1) * picks.stride, elements);
    std::set<int64_t> met;
    for (int64_t pick = 0; pick < picks.count; ++pick) met.insert(pick * picks.stride % columns);
    EXPECT_EQ(std::ssize(met), columns);
  }
}

}  // namespace
}  // namespace whynan::training
