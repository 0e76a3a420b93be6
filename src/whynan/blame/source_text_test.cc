#include "whynan/blame/source_text.h"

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

}  // namespace
}  // namespace whynan
