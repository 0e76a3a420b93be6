#include "whynan/lineage/lineage.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <numeric>

#include "whynan/health/scan.h"

#include "whynan/trace/sinks.h"

namespace whynan {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using Values = std::vector<double>;
// Gives element `at` of an op's output from the values of all its inputs.
using Kernel = std::function<double(const std::vector<Values>& inputs, size_t at)>;

struct Memory {
  std::vector<float> values;
  Storage storage;
};

struct Tensor {
  std::shared_ptr<Memory> memory;
  Shape shape;  // empty for a scalar argument
  size_t first = 0;
  DType dtype = DType::kFloat32;

  [[nodiscard]] Tensor slice(size_t start, int64_t count = 1) const {
    return {memory, {count}, first + start};
  }
  [[nodiscard]] std::span<float> values() const {
    return std::span(memory->values).subspan(first, static_cast<size_t>(element_count(shape)));
  }
  [[nodiscard]] Operand operand() const {
    return {.view = {values().data(), dtype, shape},
            .storage = shape.empty() ? nullptr : &memory->storage,
            .offset = static_cast<int64_t>(first * sizeof(float)),
            .storage_bytes = static_cast<int64_t>(memory->values.size() * sizeof(float))};
  }
};

Tensor tensor(std::vector<float> values) {
  const Shape shape{std::ssize(values)};
  return {std::make_shared<Memory>(Memory{std::move(values)}), shape};
}
Tensor scalar(float value) { return {tensor({value}).memory}; }
// Only whether an element is zero matters, and that is so in either type.
Tensor condition(std::vector<float> values) {
  Tensor made = tensor(std::move(values));
  made.dtype = DType::kInt32;
  return made;
}

double total(const Values& values) { return std::accumulate(values.begin(), values.end(), 0.0); }

Kernel kernel_for(std::string_view op) {
  return [op](const std::vector<Values>& inputs, size_t at) {
    const auto x = [&](size_t input) { return inputs[input][at % inputs[input].size()]; };
    if (op == "add") return x(0) + x(1);
    if (op == "mul") return x(0) * x(1);
    if (op == "div") return x(0) / x(1);
    if (op == "log") return std::log(x(0));
    if (op == "sqrt") return std::sqrt(x(0));
    if (op == "exp") return std::exp(x(0));
    if (op == "tanh") return std::tanh(x(0));
    if (op == "fill") return x(1);
    if (op == "where") return x(0) != 0 ? x(1) : x(2);
    if (op == "masked_fill") return x(1) != 0 ? x(2) : x(0);
    if (op == "sum") return total(inputs[0]);
    // An op that no table knows, and that is not elementwise.
    if (op == "reversed_ratio") return inputs[0].rbegin()[static_cast<ptrdiff_t>(at)] / x(1);
    EXPECT_EQ(op, "softmax");
    Values powers = inputs[0];
    for (double& power : powers) power = std::exp(power);
    return powers[at] / total(powers);
  };
}

// Plays the runtime and the recorder. Each op has a site of its own.
class Program : public testing::Test, public Ledger {
 public:
  [[nodiscard]] SiteHints hints(uint32_t /*site*/) const override { return line; }
  void add_birth(Birth& birth) override {
    birth.id = births.size();
    births.push_back(birth);
  }
  void add_sink(const Birth& /*birth*/, Sink sink) override {
    if (!is_expected(sink)) sinks.push_back(std::move(sink));
  }

 protected:
  Moment next(std::string_view op) {
    ops.emplace_back(op);
    return {static_cast<uint32_t>(ops.size() - 1), ops.size(), 0, phase};
  }

  Tensor input(std::vector<float> values, std::string_view op = "input") {
    Tensor made = tensor(std::move(values));
    Operand output = made.operand();
    OpCall call{op_traits(op), next(op), {}, {&output, 1}};
    lineage.after(call, nullptr);
    return made;
  }

  void run_into(const Tensor& result, std::string_view op, const std::vector<Tensor>& arguments) {
    const Kernel kernel = kernel_for(op);
    std::vector<Operand> inputs;
    std::vector<Values> values;
    for (const Tensor& argument : arguments) {
      inputs.push_back(argument.operand());
      values.emplace_back(argument.values().begin(), argument.values().end());
    }
    Operand output = result.operand();
    OpCall call{op_traits(op), next(op), inputs, {&output, 1}};
    const bool in_place = inputs[0].written = result.memory == arguments[0].memory;
    SavedInputs saved = in_place ? lineage.before(call) : SavedInputs{};
    for (size_t at = 0; at < result.values().size(); ++at)
      result.values()[at] = static_cast<float>(kernel(values, at));
    output.health = summarize(output.view);
    call.rerun = [&](std::span<double* const> wide, size_t /*output*/, std::span<double> again) {
      for (size_t index = 0; index < wide.size(); ++index) {
        if (wide[index] != nullptr) std::copy_n(wide[index], values[index].size(), values[index].begin());
      }
      for (size_t at = 0; at < again.size(); ++at) again[at] = kernel(values, at);
      return can_rerun;
    };
    lineage.after(call, in_place ? &saved : nullptr);
  }

  Tensor run(std::string_view op, const std::vector<Tensor>& arguments) {
    Tensor result = tensor(std::vector<float>(op == "sum" ? 1 : arguments[0].values().size()));
    run_into(result, op, arguments);
    return result;
  }
  void run_in_place(std::string_view op, const std::vector<Tensor>& arguments) {
    run_into(arguments[0], op, arguments);
  }

  Tensor masked(std::vector<float> hidden) {
    const Tensor scores = input(std::vector<float>(hidden.size(), 1));
    return run("masked_fill", {scores, condition(std::move(hidden)), scalar(-INFINITY)});
  }

  // The ops that take the blame when `used` serves as `kind`. A birth is named once for each kind.
  std::vector<std::string> blamed(const Tensor& used, SinkKind kind = SinkKind::kLoss) {
    sinks.clear();
    Operand operand = used.operand();
    lineage.judge(kind, next("sink"), {&operand, 1}, {});
    std::vector<std::string> names(sinks.size());
    for (size_t at = 0; at < names.size(); ++at) names[at] = ops.at(births.at(sinks[at].birth).site);
    return names;
  }

  SiteHints line;
  Phase phase = Phase::kForward;
  bool can_rerun = true;
  std::vector<std::string> ops{""};  // by site
  std::vector<Birth> births;
  std::vector<Sink> sinks;
  Lineage lineage{*this};
};

TEST_F(Program, FiniteValuesLeaveNoRecord) {
  const Tensor result = run("log", {input({1, 2})});
  EXPECT_THAT(blamed(result), IsEmpty());
  EXPECT_TRUE(births.empty());
  EXPECT_FALSE(result.memory->storage.taint);
}

TEST_F(Program, OperandsTellTheKindOfABirth) {
  using enum BirthKind;
  const auto kind = [&](std::string_view op, float a, float b = 1) {
    births.clear();
    run(op, {input({a}), input({b})});
    return births.size() == 1 ? births[0].kind : kUnknown;
  };
  EXPECT_EQ(kind("log", 0), kPole);
  EXPECT_EQ(kind("log", -1), kDomain);
  EXPECT_EQ(kind("exp", 100), kOverflow);
  EXPECT_EQ(kind("div", 1, 0), kPole);
  EXPECT_EQ(kind("div", 0, 0), kDomain);
  EXPECT_EQ(kind("div", 1e30F, 1e-30F), kOverflow);
  EXPECT_EQ(kind("add", NAN), kExternal);
  EXPECT_EQ(kind("reversed_ratio", 1, 0), kPole);
  EXPECT_EQ(kind("reversed_ratio", 0, 0), kDomain);
  EXPECT_EQ(kind("reversed_ratio", 1e10F, 1e-30F), kOverflow);
}

TEST_F(Program, ABirthDescribesItsFirstBadElement) {
  run("exp", {input({1, 100, 2, 200})});
  ASSERT_EQ(births.size(), 1);
  const Birth& birth = births[0];
  EXPECT_EQ(birth.value, INFINITY);
  EXPECT_EQ(birth.index, Shape{1});
  EXPECT_EQ(birth.count, 2);
  EXPECT_EQ(birth.operands.at(0).value, 100.0);
  EXPECT_EQ(ops[birth.operands.at(0).producer], "input");
  EXPECT_DOUBLE_EQ(birth.true_value.value_or(0), std::exp(100.0));
  EXPECT_FALSE(birth.inferred);
}

TEST_F(Program, UninitialisedMemoryIsBlamedOnlyIfItIsRead) {
  run_in_place("fill", {input({NAN, 1}, "empty"), scalar(0)});
  EXPECT_TRUE(births.empty());
  EXPECT_THAT(blamed(run("sum", {input({NAN, 1}, "empty")})), ElementsAre("empty"));
  EXPECT_EQ(births.at(0).kind, BirthKind::kUninitialised);
}

TEST_F(Program, AMaskIsNoHarm) {
  const Tensor scores = run("add", {masked({0, 1}), input({1, 2})});
  EXPECT_THAT(blamed(run("softmax", {scores})), IsEmpty());
  EXPECT_THAT(blamed(scores, SinkKind::kBuffer), IsEmpty());
  ASSERT_EQ(births.size(), 1);
  EXPECT_EQ(births[0].kind, BirthKind::kLiteral);
}

TEST_F(Program, TheOpThatTurnsAMaskIntoNanIsBlamed) {
  EXPECT_THAT(blamed(run("mul", {masked({0, 1}), input({1, 0})})), ElementsAre("mul"));
  EXPECT_THAT(births.back().masks, ElementsAre(births[0].site));
  EXPECT_THAT(blamed(run("softmax", {masked({1, 1})})), ElementsAre("softmax"));
  EXPECT_EQ(ops[births.back().masks.at(0)], "masked_fill");
  EXPECT_THAT(blamed(run("sum", {masked({0, 1})})), ElementsAre("sum"));
}

TEST_F(Program, AComputedInfinityKeepsTheBlameForItsNan) {
  const Tensor product = run("mul", {run("log", {input({0, 1})}), scalar(0)});
  ASSERT_THAT(blamed(run("sum", {product})), ElementsAre("log"));
  EXPECT_TRUE(std::isnan(sinks[0].value));
  EXPECT_TRUE(sinks[0].spread);
  ASSERT_EQ(sinks[0].path.size(), 2);
  EXPECT_EQ(ops[sinks[0].path[0].site], "mul");
  EXPECT_THAT(sinks[0].path[0].operands, ElementsAre(-INFINITY, 0));
}

TEST_F(Program, AViewSeesOnlyItsOwnElements) {
  const Tensor roots = run("sqrt", {input({1, -1, -1, 4})});
  run_in_place("log", {roots.slice(3)});
  run_into(roots.slice(2), "div", {input({0}), input({0})});
  EXPECT_THAT(blamed(roots.slice(0)), IsEmpty());
  EXPECT_THAT(blamed(roots.slice(2, 2)), ElementsAre("div"));
  EXPECT_THAT(blamed(roots.slice(0, 2)), ElementsAre("sqrt"));
}

TEST_F(Program, OverwritingClearsTheOrigin) {
  const Tensor roots = run("sqrt", {input({-1, 1, -1})});
  run_in_place("fill", {roots.slice(0), scalar(0)});
  EXPECT_THAT(blamed(roots), ElementsAre("sqrt"));
  run_in_place("fill", {roots.slice(2), scalar(0)});
  EXPECT_THAT(blamed(roots, SinkKind::kWeight), IsEmpty());
  run_in_place("fill", {roots, scalar(0)});
  EXPECT_FALSE(roots.memory->storage.taint);
}

TEST_F(Program, AnInPlaceOpPassesOnWhatItOverwrites) {
  const Tensor logs = run("log", {input({0, 1})});
  run_in_place("mul", {logs, scalar(0)});
  ASSERT_THAT(blamed(logs), ElementsAre("log"));
  EXPECT_THAT(sinks[0].path.at(0).operands, ElementsAre(-INFINITY, 0));
}

TEST_F(Program, ABirthInPlaceIsInferred) {
  const Tensor values = input({1, 2});
  run_in_place("div", {values, input({1, 0})});
  ASSERT_THAT(blamed(values), ElementsAre("div"));
  EXPECT_EQ(births[0].kind, BirthKind::kPole);
  EXPECT_TRUE(births[0].inferred);
  EXPECT_EQ(births[0].operands.at(0).value, std::nullopt);
}

TEST_F(Program, WherePicksByElement) {
  const Tensor logs = run("log", {input({-1, -1, 1})});
  const Tensor roots = run("sqrt", {input({-1, -1, -1})});
  const Tensor picked = run("where", {condition({0, 1, 1}), logs, roots});
  EXPECT_THAT(blamed(picked.slice(2)), IsEmpty());
  EXPECT_THAT(blamed(picked.slice(0)), ElementsAre("sqrt"));
  EXPECT_THAT(blamed(picked.slice(1)), ElementsAre("log"));
}

TEST_F(Program, TheUnselectedBranchHarmsOnlyThroughItsDerivative) {
  const Tensor roots = run("sqrt", {input({-1, 4})});
  EXPECT_THAT(blamed(run("where", {condition({0, 1}), roots, scalar(0)})), IsEmpty());
  phase = Phase::kBackward;
  ASSERT_THAT(blamed(run("div", {input({0, 1}), roots}), SinkKind::kGradient), ElementsAre("sqrt"));
  EXPECT_TRUE(sinks[0].through_derivative);
}

TEST_F(Program, AnOverflowThatBecomesAWrongZeroIsHarm) {
  const Tensor values = input({3e20F, 4e20F});
  run("div", {values, run("sqrt", {run("sum", {run("mul", {values, values})})})});
  ASSERT_EQ(sinks.size(), 1);
  EXPECT_EQ(sinks[0].kind, SinkKind::kWrongZero);
  EXPECT_EQ(ops[sinks[0].site], "div");
  EXPECT_EQ(ops[births.at(sinks[0].birth).site], "mul");
  EXPECT_NEAR(sinks[0].true_value.value_or(0), 0.6, 1e-6);
}

TEST_F(Program, AnOverflowWhoseLimitIsRightIsNoHarm) {
  const Tensor huge = run("exp", {input({100})});
  run("tanh", {huge});
  run("div", {input({1}), run("add", {huge, scalar(1)})});
  EXPECT_EQ(births.size(), 1);
  EXPECT_TRUE(sinks.empty());
}

TEST_F(Program, AnUnknownOpIsFollowedByRunningItAgain) {
  const Tensor result = run("reversed_ratio", {run("sqrt", {input({-1, 1, 0})}), input({0, 1, 1})});
  EXPECT_THAT(blamed(result.slice(0)), ElementsAre("reversed_ratio"));
  EXPECT_THAT(blamed(result.slice(2)), ElementsAre("sqrt"));
}

TEST_F(Program, WithNoRerunAnUnknownOpPassesOnItsInput) {
  can_rerun = false;
  EXPECT_THAT(blamed(run("reversed_ratio", {run("sqrt", {input({-1, 1})}), scalar(1)})), ElementsAre("sqrt"));
  EXPECT_THAT(blamed(run("reversed_ratio", {input({1, 1}), scalar(0)})), ElementsAre("reversed_ratio"));
  EXPECT_TRUE(births.back().inferred);
}

TEST_F(Program, ASilencedLineIsNeverBlamed) {
  line.silenced = true;
  const Tensor logs = run("log", {input({-1})});
  line = {};
  EXPECT_THAT(blamed(run("sum", {logs})), IsEmpty());
}

TEST_F(Program, AMaskDoesNotHideAPoleOfTheSameSign) {
  const Tensor masked = run("masked_fill", {input({-1, 1}), condition({0, 1}), scalar(-INFINITY)});
  const Tensor ratio = run("div", {masked, input({0, 1})});
  EXPECT_THAT(blamed(run("sum", {ratio.slice(0)})), ElementsAre("div"));
}

}  // namespace
}  // namespace whynan
