// A runtime of one op at a time, whose "compiled" results the test chooses.

#include "whynan/replay/compiled_program.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <deque>

#include "whynan/base/thresholds.h"
#include "whynan/replay/value_call.h"

namespace whynan {
namespace {

using Outcome = CompiledProgram::Outcome;

constexpr float kNanValue = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct Tensor {
  explicit Tensor(float element) : elements{1, element} {}
  Tensor(const Tensor&) = delete;
  Tensor& operator=(const Tensor&) = delete;

  std::array<float, 2> elements;
  std::array<int64_t, 1> shape{2};
  Value value{{elements.data(), DType::kFloat32, shape}};
};

// Runs a chain of ops with the given results, and gives the last as the twin.
class Chain final : public Replayer {
 public:
  struct Step {
    std::string op;
    float result;
  };

  Chain(uint32_t stack, float input, std::vector<Step> steps)
      : stack_(stack), input_(input), steps_(std::move(steps)) {}

  Replay run(const Trial& /*trial*/) override {
    ++runs;
    Tensor* last = &tensors_.emplace_back(input_);
    for (const Step& step : steps_) {
      Tensor& next = tensors_.emplace_back(step.result);
      Values::instance().observe({&Recorder::instance().define_op(step.op, false), stack_}, {&last->value, 1},
                                 {&next.value, 1});
      last = &next;
    }
    Replay replay = outcome;
    (replay.obstacle.empty() ? replay.twins : replay.alive).push_back(operand_of(last->value));
    return replay;
  }

  Replay outcome;
  int runs = 0;

 private:
  uint32_t stack_;
  float input_;
  std::vector<Step> steps_;
  std::deque<Tensor> tensors_;
};

class Compiled : public ::testing::Test {
 protected:
  void SetUp() override {
    std::string name = std::filesystem::temp_directory_path() / "whynan-XXXXXX";
    folder_ = mkdtemp(name.data());
    recorder_.start({folder_});
    since_ = recorder_.mark();
  }
  void TearDown() override {
    recorder_.finish();
    Values::instance().clear();
    std::filesystem::remove_all(folder_);
  }

  // The call gave `result`, which the program then reads.
  Outcome call(CompiledProgram& program, float result, Chain& replayer,
               std::vector<CompiledCall::Trip> trips = {}) {
    Tensor output(result);
    ValueCall call({&recorder_.define_op("run", false), stack_}, {}, {&output.value, 1});
    call.trips = std::move(trips);
    const Outcome outcome = program.examine(call, replayer, std::isfinite(result) && call.trips.empty());
    Values::instance().judge(SinkKind::kEscape, stack_, "numpy", {&output.value, 1});
    return outcome;
  }

  Report report() { return recorder_.report(since_, false); }

  Recorder& recorder_ = Recorder::instance();
  uint32_t stack_ = recorder_.define_stack({.frames = {{.file = "program.py", .line = 1}}});
  std::filesystem::path folder_;
  Recorder::Mark since_;
};

TEST_F(Compiled, AnOutputTakesTheOriginOfItsTwin) {
  CompiledProgram program({});
  Chain replayer(stack_, -1, {{"sqrt", kNanValue}, {"sum", kNanValue}});
  EXPECT_EQ(call(program, kNanValue, replayer), Outcome::kExplained);
  EXPECT_EQ(report().findings.at(0).op, "sqrt");
}

TEST_F(Compiled, OnlyAnExactReplayBlamesTheCompiler) {
  for (const bool is_exact : {true, false}) {
    since_ = recorder_.mark();
    CompiledProgram program({});
    Chain replayer(stack_, 4, {{"sqrt", 2}});
    replayer.outcome = {.is_exact = is_exact, .can_redraw = !is_exact};
    call(program, kNanValue, replayer);
    EXPECT_EQ(report().findings.at(0).op, is_exact ? kCompiledOp : "run");
    EXPECT_EQ(replayer.runs, is_exact ? 1 : threshold::kMaxDraws);
  }
}

TEST_F(Compiled, ABirthBeforeTheObstacleKeepsTheBlame) {
  CompiledProgram program({});
  Chain replayer(stack_, -1, {{"log", kNanValue}});
  replayer.outcome.obstacle = "a callback";
  EXPECT_EQ(call(program, kNanValue, replayer), Outcome::kUnexplained);
  EXPECT_EQ(report().findings.at(0).op, "log");
}

TEST_F(Compiled, ANanInsideThatCannotBeFollowedIsUnchecked) {
  CompiledProgram program({.name = "f", .advice = "run it eagerly"});
  Chain replayer(stack_, 1, {{"sin", 1}});
  replayer.outcome.obstacle = "a callback";
  call(program, 1, replayer, {{0, kNegInf}});
  EXPECT_EQ(report().verdict, Verdict::kHealthy);
  call(program, 1, replayer, {{0, kNan}});
  EXPECT_EQ(report().verdict, Verdict::kUnchecked);
}

TEST_F(Compiled, RepeatsStopAtTheBudget) {
  CompiledProgram program({.size = {.ops = threshold::kReplayBudget}});
  Chain replayer(stack_, -1, {{"sqrt", kNanValue}});
  EXPECT_EQ(call(program, kNanValue, replayer), Outcome::kExplained);
  since_ = recorder_.mark();
  EXPECT_EQ(call(program, kNanValue, replayer), Outcome::kStoodIn);
  EXPECT_EQ(replayer.runs, 1);
}

TEST_F(Compiled, AnOverflowThatOnlyTheReplayMeetsIsNoFault) {
  const std::vector<Chain::Step> steps = {{"exp", kInfinity}, {"sin", kNanValue}, {"item", 0}};
  CompiledProgram program({.has_float16 = true});
  Chain replayer(stack_, 100, steps);
  call(program, 0.5, replayer);
  EXPECT_EQ(report().verdict, Verdict::kHealthy);

  CompiledProgram portable({.has_float16 = true, .is_portable = true});
  call(portable, 0.5, replayer);
  EXPECT_EQ(report().findings.at(0).cause, "hidden-by-wider-arithmetic");

  call(program, 0, replayer);
  EXPECT_EQ(report().verdict, Verdict::kFault);
}

}  // namespace
}  // namespace whynan
