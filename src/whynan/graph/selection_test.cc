#include "whynan/graph/selection.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace whynan::graph {
namespace {

using ::testing::ElementsAre;

TEST(Filter, EveryFieldMustAllowAndNoneDeny) {
  Filter filter;
  filter.add(Filter::kNode, true, "dense");
  filter.add(Filter::kNode, true, "f/conv$");
  filter.add(Filter::kNode, true, "absent");
  filter.add(Filter::kDType, true, "float");
  filter.add(Filter::kOp, false, "Const");
  EXPECT_TRUE(filter.passes("dense_1/MatMul", "dense_1/MatMul", "MatMul", "float32"));
  EXPECT_TRUE(filter.passes("conv", "f/conv", "Conv2D", "float16"));
  EXPECT_FALSE(filter.passes("my/dense", "my/dense", "MatMul", "float32"));
  EXPECT_FALSE(filter.passes("dense", "dense", "MatMul", "bfloat16"));
  EXPECT_FALSE(filter.passes("dense", "dense", "Const", "float32"));
  EXPECT_THAT(filter.idle(), ElementsAre("absent"));
  EXPECT_THROW(filter.add(Filter::kOp, true, "("), std::invalid_argument);
}

TEST(Selection, ANamedWatchComesBeforeTheWildcard) {
  Selection selection({{"*", -1, {}, {"all"}}, {"a", 1, {}, {"own"}}, {"b", 0}}, {});
  const Node node{.name = "a", .outputs = {{}, {}}};
  EXPECT_THAT(selection.choose({}, node, 0).watch->urls, ElementsAre("all"));
  EXPECT_THAT(selection.choose({}, node, 1).watch->urls, ElementsAre("own"));
  EXPECT_THAT(selection.warnings(), ElementsAre("the watch of b:0 matches nothing"));
  EXPECT_THROW(Selection({{"*", 0}}, {}), std::invalid_argument);
  EXPECT_THROW(Selection({{"a", -1}}, {}), std::invalid_argument);
}

}  // namespace
}  // namespace whynan::graph
