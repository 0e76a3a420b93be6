#include "whynan/ops/op_rule.h"

#include <gtest/gtest.h>

#include <set>

#include "whynan/ops/families.h"

namespace whynan {
namespace {

TEST(OpRule, NoNameIsInTwoRows) {
  for (const auto list : {&OpRule::names, &OpRule::torch, &OpRule::tensorflow, &OpRule::jax, &OpRule::onnx}) {
    std::set<std::string_view> seen;
    for (const op_family::Rules family : op_family::all()) {
      for (const OpRule& rule : family) {
        for (const std::string_view name : op_family::split_names(rule.*list))
          EXPECT_TRUE(!name.empty() && seen.insert(name).second) << name;
      }
    }
  }
}

TEST(OpRule, ARuntimesOwnNameComesFirst) {
  EXPECT_EQ(neutral_name(Runtime::kTorch, "max"), "max");
  EXPECT_EQ(neutral_name(Runtime::kTensorFlow, "max"), "amax");
  EXPECT_EQ(neutral_name(Runtime::kJax, "max"), "maximum");
  EXPECT_EQ(neutral_name(Runtime::kOnnx, "ReduceMax"), "amax");
  EXPECT_EQ(neutral_name(Runtime::kOnnx, "LogSoftmax"), "log_softmax");
}

TEST(OpRule, AnExactNameBeatsAPatternAndALongPatternAShortOne) {
  EXPECT_TRUE(op_traits("special_entr").is(op_flag::kHasPoles));
  EXPECT_EQ(op_traits("special_i1").flags, op_flag::kElementwise);
  EXPECT_TRUE(op_traits("upsample_linear1d").is(op_flag::kArithmetic));
  EXPECT_EQ(op_traits("special_i1_backward").flags, 0U);
  EXPECT_TRUE(op_rule("an_op_of_some_plugin").names.empty());
}

}  // namespace
}  // namespace whynan
