#include "whynan/lineage/source_hints.h"

#include <gtest/gtest.h>

namespace whynan {
namespace {

SiteHints of_line(const std::string& source) { return hints_from({.frames = {{.source = source}}}); }

TEST(SourceHints, TheIgnoreMarkMayBeSpacedAndCasedFreely) {
  for (const char* line :
       {"x = y.log()  # whynan: ignore", "x = f()#whynan:ignore\r", "f()  # noqa  WhyNaN :\tIgnore"}) {
    EXPECT_TRUE(of_line(line).silenced) << line;
  }
  EXPECT_FALSE(of_line("print('whynan: ignore')").silenced);
}

TEST(SourceHints, TheIgnoreMarkCoversWhatItsLineCalls) {
  EXPECT_TRUE(hints_from({.frames = {{.source = "y.log()"}, {.source = "f(y)  # whynan: ignore"}}}).silenced);
}

}  // namespace
}  // namespace whynan
