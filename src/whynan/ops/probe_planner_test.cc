#include "whynan/ops/probe_planner.h"

#include <gtest/gtest.h>

namespace whynan {
namespace {

using enum DType;

class Planning : public testing::Test {
 protected:
  size_t tensor(DType dtype = kFloat32) { return planner_.add_value({dtype}); }
  size_t number(double value) { return planner_.add_value({kFloat32, true, value}); }
  size_t apply(const std::string& op, std::vector<size_t> operands, DType dtype = kFloat32) {
    const size_t result = tensor(dtype);
    last_op_ = planner_.add_op(op, op_traits(op), std::move(operands), {result});
    return result;
  }
  // Those of the last op.
  [[nodiscard]] std::vector<size_t> probed() const {
    std::vector<size_t> values;
    for (const ProbePlanner::Probe& probe : planner_.probes_of(last_op_)) values.push_back(probe.value);
    return values;
  }

  ProbePlanner planner_;
  size_t last_op_ = 0;
};

TEST_F(Planning, ADivisorIsProbedWhereItCanOverflow) {
  const size_t squares = tensor();
  apply("div", {tensor(), apply("add", {apply("sqrt", {squares}), number(1e-8)})});
  EXPECT_EQ(probed(), std::vector{squares});
  EXPECT_EQ(planner_.risk(), Risk::kRare);
  const size_t sum = apply("add", {tensor(kFloat16), number(100)}, kFloat16);
  apply("rsqrt", {apply("cast", {sum})});
  EXPECT_EQ(probed(), std::vector{sum});
  EXPECT_EQ(planner_.risk(), Risk::kCommon);
}

TEST_F(Planning, SomeDivisorsCannotOverflow) {
  apply("div", {tensor(), number(2)});
  apply("div", {tensor(), apply("add", {number(1), apply("sigmoid", {tensor()})})});
  apply("div", {tensor(), apply("cast", {tensor(kInt32)})});
  apply("div", {tensor(), planner_.add_value({.dtype = kFloat32, .is_checked = true})});
  apply("pow", {tensor(), number(2)});
  EXPECT_EQ(planner_.risk(), Risk::kNone);
  apply("pow", {tensor(), number(-0.5)});
  EXPECT_EQ(planner_.risk(), Risk::kRare);
}

TEST_F(Planning, OnlyABoundNearTheLimitSaturates) {
  const size_t half = tensor(kFloat16);
  apply("minimum", {half, number(6)}, kFloat16);
  apply("maximum", {half, tensor(kFloat16)}, kFloat16);
  apply("minimum", {tensor(), tensor()});
  EXPECT_EQ(planner_.risk(), Risk::kNone);
  apply("minimum", {half, apply("cast", {number(65504)}, kFloat16)}, kFloat16);
  EXPECT_EQ(probed(), std::vector{half});
}

TEST_F(Planning, AComparisonCountsOnlyIfItsOutcomeLeaves) {
  const size_t scores = tensor();
  const size_t positive = apply("gt", {scores, number(0)}, kBool);
  planner_.add_result(apply("where", {positive, tensor(), number(0)}));
  EXPECT_EQ(planner_.risk(), Risk::kNone);
  planner_.add_result(apply("mean", {apply("cast", {positive})}));
  EXPECT_EQ(planner_.probes_of(0).at(0).hazard, Hazard::kComparison);
  apply("ne", {scores, scores}, kBool);
  EXPECT_EQ(planner_.probes_of(last_op_).at(0).hazard, Hazard::kTest);
}

TEST(Hazard, AnOpDecidesOnlyIfItGivesIntegers) {
  EXPECT_EQ(hazard_of(op_traits("cast"), kInt32), Hazard::kDecision);
  EXPECT_EQ(hazard_of(op_traits("cast"), kBool), Hazard::kNone);
  EXPECT_EQ(hazard_of(op_traits("max"), kInt64), Hazard::kDecision);
  EXPECT_EQ(hazard_of(op_traits("max"), kFloat32), Hazard::kNone);
}

}  // namespace
}  // namespace whynan
