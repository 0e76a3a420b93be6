#include "whynan/record/filters.h"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <random>
#include <set>

#include "whynan/base/error.h"
#include "whynan/record/settings.h"

namespace whynan {
namespace {

TEST(StepSet, HoldsJustTheStepsOfItsRanges) {
  constexpr int64_t kEnd = 120;
  std::mt19937 random(1);
  const auto below = [&](int64_t bound) { return static_cast<int64_t>(random() % bound); };
  for (int trial = 0; trial < 300; ++trial) {
    std::string text;
    std::set<int64_t> expected;
    for (int64_t ranges = 1 + below(5); ranges > 0; --ranges) {
      const int64_t first = below(80);
      const int64_t form = below(8);
      const int64_t last = form < 2 ? first : form == 2 ? kEnd : first + below(20);
      const int64_t period = form < 2 ? 1 : 1 + below(3);
      text += form < 2    ? fmt::format("{},", first)
              : form == 2 ? fmt::format(" {}-/{}, ", first, period)
                          : fmt::format("{} - {} / {},", first, last, period);
      for (int64_t step = first; step <= last; step += period) expected.insert(step);
    }
    const StepSet steps(text);
    for (int64_t step = 0; step <= kEnd; ++step)
      ASSERT_EQ(steps.contains(step), expected.contains(step)) << text << " at " << step;
  }
}

TEST(StepSet, KnowsWhenItLeavesNothingOut) {
  EXPECT_TRUE(StepSet().is_all());
  EXPECT_TRUE(StepSet("5-,0-4").is_all());
  EXPECT_FALSE(StepSet("5-,0-3").is_all());
  EXPECT_FALSE(StepSet("0-/2").is_all());
}

TEST(StepSet, RefusesWhatIsNoRange) {
  for (const char* text :
       {"", ",", "-5", "5-3", "1-/0", "1.5", "1 2", "3/2", "1-2-3", "99999999999999999999"})
    EXPECT_THROW(StepSet{text}, Error) << text;
}

TEST(CoversModule, TakesInWhatAModuleHolds) {
  EXPECT_TRUE(covers_module("layers.1", "layers.1"));
  EXPECT_TRUE(covers_module("layers.1", "layers.1.attn"));
  EXPECT_FALSE(covers_module("layers.1", "layers.10"));
  EXPECT_FALSE(covers_module("attn", "layers.1.attn"));
  EXPECT_TRUE(covers_module("*.attn", "layers.1.attn.q"));
  EXPECT_TRUE(covers_module("layers.[0-3]", "layers.2.mlp"));
  EXPECT_TRUE(covers_module("blocks[2]", "blocks[2].mlp"));
  EXPECT_TRUE(covers_module("/encoder", "/encoder/MatMul"));
  EXPECT_FALSE(covers_module("encoder", ""));
}

TEST(ParseSize, ReadsUnitsAsPowersOf1024) {
  EXPECT_EQ(parse_size("0"), 0);
  EXPECT_EQ(parse_size("4096"), 4096);
  EXPECT_EQ(parse_size("500MB"), int64_t{500} << 20U);
  EXPECT_EQ(parse_size("2G"), int64_t{2} << 30U);
  EXPECT_EQ(parse_size(" 1.5 gib "), int64_t{3} << 29U);
  for (const char* text : {"", "-1", "MB", "1,5G", "2X", "1e9", "9999999999T"})
    EXPECT_THROW(parse_size(text), Error) << text;
}

}  // namespace
}  // namespace whynan
