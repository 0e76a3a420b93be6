#include "whynan/analysis/source_text.h"

#include <gtest/gtest.h>

#include <array>

namespace whynan {
namespace {

TEST(SourceText, NamesAnOperandOnlyWhereTheLineMakesItPlain) {
  const std::vector<std::array<std::string_view, 3>> cases = {
      {"dist = torch.sqrt(squared)", "sqrt", "squared"},
      {"y = self.var.sqrt()", "sqrt", "self.var"},
      {"p.log_()", "log", "p"},
      {"y = F.softmax(scores, dim=-1)", "softmax", "scores"},
      {"y = log(p)  # not log(q)", "log", "p"},
      {"y = x / norm + 1", "div", "norm"},
      {"x /= count", "div", "count"},
      {"y = x.div(count)", "div", "count"},
      {"y = 1 / scale", "reciprocal", "scale"},
      {"y = torch.div(x, count)", "div", ""},
      {"y = x / 2", "div", ""},
      {"y = x / norm(x)", "div", ""},
      {"y = a / b / c", "div", ""},
      {"y = x /", "div", ""},
      {"y = torch.sqrt(x + 1)", "sqrt", ""},
      {"y = torch.sqrt(x[0])", "sqrt", ""},
      {"y = torch.rsqrt(x)", "sqrt", ""},
      {"y = x.sum().sqrt()", "sqrt", ""},
      {"y = a.log() - b.log()", "log", ""},
      {"", "log", ""}};
  for (const auto& [source, op, name] : cases) EXPECT_EQ(operand_name(source, op), name) << source;
}

Stack at(const std::string& source, const std::string& following = "") {
  return {.frames = {{.source = "isnan(nanmean(x))", .library = true}, {.source = source}},
          .following = following};
}

TEST(SourceText, FindsTestsOnAndAfterTheUsersLine) {
  EXPECT_TRUE(tests_non_finite(at("if math.isnan(loss.item()):")));
  EXPECT_TRUE(tests_non_finite(at("v = loss.item()", "if not np.isfinite(v):")));
  EXPECT_FALSE(tests_non_finite(at("v = thisnan.item()")));
  EXPECT_FALSE(tests_non_finite({}));
}

TEST(SourceText, TellsAFilterFromACheck) {
  for (const char* filter : {"m = v[~np.isnan(v)].mean()", "v[np.isnan(v)] = 0", "ok = np.isfinite(v)",
                             "m = min(x for x in v if not math.isnan(x))", "v = np.where(np.isnan(v), 0, v)"})
    EXPECT_TRUE(filters_non_finite(at("v = t.numpy()", filter))) << filter;
  for (const char* check : {"if np.isnan(v).any():", "assert not np.isnan(v[0])", "print(np.isnan(v).sum())",
                            "bad = [x for x in v if math.isnan(x)]", "ok = np.isfinite(v).all()",
                            "m = v2[~np.isnan(v2)]", "m = v.mean()  # v[~isnan(v)]"})
    EXPECT_FALSE(filters_non_finite(at("v = t.numpy()", check))) << check;
}

TEST(SourceText, OnlyTheLineItselfHandlesAValue) {
  const Stack later = at("v = a / b", "m = np.nanmean(w)");
  EXPECT_TRUE(skips_non_finite(later));
  EXPECT_FALSE(handles_non_finite(later));
  EXPECT_TRUE(handles_non_finite(at("v = np.nan_to_num(a / b)")));
  EXPECT_TRUE(handles_non_finite(at("v = np.where(b > 0, a / b, 0)")));
  EXPECT_FALSE(skips_non_finite(at("m = np.mean(v)")));
  EXPECT_FALSE(handles_non_finite({}));
}

}  // namespace
}  // namespace whynan
