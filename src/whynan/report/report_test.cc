#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "whynan/report/json.h"
#include "whynan/report/terminal.h"

namespace whynan {
namespace {

using testing::HasSubstr;

Report faulty() {
  const Stack stack{.frames = {{"/u/train.py", 13, "distance", "dist = torch.sqrt(squared)"}},
                    .name = "head"};
  const Finding finding{.cause = "sqrt-gradient-at-zero",
                        .op = "sqrt",
                        .phase = Phase::kBackward,
                        .step = 16,
                        .stack = stack,
                        .harm = "the weights became NaN at step 16",
                        .explanation = "squared[5] is 0",
                        .fix = "add 1e-12",
                        .birth = {.value = INFINITY, .operands = {{0.5}, {-INFINITY}, {}}, .true_value = NAN},
                        .path = {{"+inf"}, {"all 6 weights", "/u/train.py", 24}}};
  return {.verdict = Verdict::kFault,
          .findings = {finding},
          .ignored = {{"masked_fill", Phase::kForward, stack, -INFINITY, 2, "a deliberate value"}},
          .ops = 1234,
          .steps = 17,
          .trace = "runs/7"};
}

// The parser takes neither NaN nor bytes that are not UTF-8.
std::string json_at(const Report& report, const std::string& pointer) {
  return nlohmann::json::parse(to_json(report)).at(nlohmann::json::json_pointer(pointer)).dump();
}

TEST(Json, HasTheKeysOfTheContractAndNoBareNan) {
  const std::vector<std::pair<const char*, const char*>> expected = {
      {"/verdict", R"("fault")"},
      {"/findings/0/severity", R"("fault")"},
      {"/findings/0/cause", R"("sqrt-gradient-at-zero")"},
      {"/findings/0/op", R"("sqrt")"},
      {"/findings/0/phase", R"("backward")"},
      {"/findings/0/step", "16"},
      {"/findings/0/rank", "0"},
      {"/findings/0/name", R"("head")"},
      {"/findings/0/stack/0/file", R"("/u/train.py")"},
      {"/findings/0/stack/0/line", "13"},
      {"/findings/0/stack/0/function", R"("distance")"},
      {"/findings/0/explanation", R"("squared[5] is 0")"},
      {"/findings/0/fix", R"("add 1e-12")"},
      {"/findings/0/birth/value", R"("inf")"},
      {"/findings/0/birth/operands", R"([0.5,"-inf",null])"},
      {"/findings/0/birth/true_value", R"("nan")"},
      {"/ignored/0/value", R"("-inf")"},
      {"/unwatched", "[]"}};
  for (const auto& [pointer, value] : expected) EXPECT_EQ(json_at(faulty(), pointer), value) << pointer;
}

TEST(Json, SurvivesUnknownsAndBytesThatAreNotText) {
  Report report = faulty();
  report.findings[0].step.reset();
  report.findings[0].phase = static_cast<Phase>(200);
  report.trace = "a\xff\n";
  EXPECT_EQ(json_at(report, "/findings/0/step"), "null");
  EXPECT_EQ(json_at(report, "/findings/0/phase"), R"("unknown")");
  EXPECT_EQ(json_at(report, "/trace"), "\"a\uFFFD\\n\"");
}

TEST(Terminal, AHealthyRunIsOneLine) {
  Report report = faulty();
  report.verdict = Verdict::kHealthy;
  report.findings.clear();
  report.unwatched = {{"an op", 3}};
  report.ignored.at(0).rule = "mask";
  EXPECT_EQ(
      to_terminal(report),
      "whynan: healthy  1,234 ops checked in 17 steps; 1 harmless source ignored; unwatched: an op (3); "
      "trace runs/7\n");
  EXPECT_THAT(
      to_terminal(report, {.show_ignored = true}),
      HasSubstr("train.py:13  -inf from masked_fill, in module head, 2 times: a deliberate value [mask]\n"));
  report.has_raised = true;
  EXPECT_THAT(to_terminal(report), testing::Not(HasSubstr("healthy")));
}

TEST(Terminal, AFaultSaysWhereWhyAndWhatToDo) {
  EXPECT_EQ(to_terminal(faulty()),
            "whynan: FAULT  the weights became NaN at step 16\n"
            "  born     train.py:13  dist = torch.sqrt(squared)    backward of sqrt, in module head\n"
            "  why      squared[5] is 0\n"
            "  path     +inf → all 6 weights (train.py:24)\n"
            "  fix      add 1e-12\n"
            "  ignored  1 harmless source (--show-ignored)\n"
            "  trace    runs/7\n");
}

TEST(Terminal, AnUncheckedRunSaysWhatWasMissed) {
  EXPECT_EQ(to_terminal({.unwatched = {{"JAX", 1, true}}, .trace = "runs/7"}),
            "whynan: UNCHECKED  nothing could be watched\n  unwatched JAX\n  trace    runs/7\n");
}

TEST(Terminal, ColourAddsOnlyEscapeSequences) {
  std::string text = to_terminal(faulty(), {.colour = true});
  EXPECT_THAT(text, HasSubstr("\x1b[1;31mFAULT\x1b[0m"));
  for (size_t at = text.find('\x1b'); at != std::string::npos; at = text.find('\x1b'))
    text.erase(at, text.find('m', at) - at + 1);
  EXPECT_EQ(text, to_terminal(faulty()));
}

TEST(Terminal, AFileGetsNoColour) {
  std::FILE* file = std::tmpfile();
  ASSERT_NE(file, nullptr);
  EXPECT_FALSE(wants_colour(fileno(file)));
  std::fclose(file);
}

TEST(Terminal, ControlCharactersAreShownAndNeverObeyed) {
  const auto page = [](const std::string& text, Verdict verdict) {
    const Stack stack{.frames = {{text, 1, text, text, true}, {text, 2, text, text}}, .name = text};
    const Finding finding{
        .op = text, .stack = stack, .harm = text, .explanation = text, .fix = text, .path = {{text, text}}};
    const Ignored source{.op = text, .stack = stack, .reason = text};
    return to_terminal({.verdict = verdict,
                        .findings = {finding, finding},
                        .ignored = {source},
                        .unwatched = {{text}},
                        .cut_short = text,
                        .ops = 1,
                        .steps = 1,
                        .trace = text},
                       {.show_ignored = true});
  };
  for (const Verdict verdict : {Verdict::kHealthy, Verdict::kFault}) {
    EXPECT_EQ(page("\x1b[2J\r\n\x7f\xc2\x9b\té×", verdict), page(R"(\x1b[2J\x0d\x0a\x7f\x9b é×)", verdict));
  }
  EXPECT_THAT(page("é×", Verdict::kFault), HasSubstr("é×"));
}

}  // namespace
}  // namespace whynan
