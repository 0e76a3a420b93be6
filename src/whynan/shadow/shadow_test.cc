#include "whynan/shadow/shadow.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>

namespace whynan::shadow {
namespace {

double rounded_to(DType dtype, double value) {
  if (dtype == DType::kFloat64) return value;
  const auto bits = std::bit_cast<uint32_t>(static_cast<float>(value));
  const uint32_t in_bfloat16 = (bits + 0x7FFFU + ((bits >> 16U) & 1U)) & 0xFFFF0000U;
  return std::bit_cast<float>(dtype == DType::kFloat32 ? bits : in_bfloat16);
}

struct Number final : Tensor {
  explicit Number(double given) : value(given) {}
  [[nodiscard]] HostValues read() const override {
    const auto copy = std::make_shared<double>(value);
    return {copy.get(), DType::kFloat64, copy};
  }
  [[nodiscard]] bool is_shared() const override { return false; }
  double value;
};

// A runtime of single numbers, in which a site is a line.
class Program : public testing::Test, Log {
 protected:
  struct Variable {
    double real = 0;
    std::shared_ptr<Value> value;
  };

  Variable constant(double value) {
    const double real = rounded_to(dtype, value);
    return {real, held(shadow.add_leaf(std::make_shared<Number>(real), dtype, 1))};
  }

  Variable run(uint32_t line, const char* op, const Variable& x, const Variable& y) {
    const OpTraits& traits = op_rule(op).traits;
    Value* output = nullptr;
    shadow.follow({std::make_unique<Formula>(traits, dtype, runs),
                   &traits,
                   line,
                   false,
                   false,
                   {x.value.get(), y.value.get()},
                   {{.dtype = dtype, .elements = 1}}},
                  {&output, 1});
    return {rounded_to(dtype, traits.formula(x.real, y.real)), held(output)};
  }

  void print(const Variable& x) {
    shadow.judge({RoundingSink::kResult, 99, x.value.get(), Part::whole(*x.value)}, Number(x.real));
  }

  DType dtype = DType::kBFloat16;
  std::vector<Rounding> found;
  int64_t shadowed_ops = 0;
  int64_t runs = 0;
  Shadow shadow{*this, false};

 private:
  struct Formula final : Operation {
    Formula(const OpTraits& of, DType type, int64_t& counter) : traits(of), own(type), runs(counter) {}
    bool run(std::span<const TensorPtr> inputs, const Precision& precision,
             std::span<TensorPtr> outputs) override {
      const DType type = precision.type == Precision::kOwn     ? own
                         : precision.type == Precision::kWider ? wider_than(own)
                                                               : DType::kFloat64;
      const auto operand = [&](size_t index) {
        return rounded_to(type, static_cast<const Number&>(*inputs[index]).value);
      };
      outputs[0] = std::make_shared<Number>(
          rounded_to(precision.rounds_results ? own : type, traits.formula(operand(0), operand(1))));
      ++runs;
      return true;
    }
    const OpTraits& traits;
    DType own;
    int64_t& runs;
  };

  std::shared_ptr<Value> held(Value* value) {
    return {value, [this](Value* given) { shadow.release(given); }};
  }
  Stack stack_of(uint32_t site) override { return {.frames = {{.file = "program.py", .line = site}}}; }
  void add(Rounding rounding) override { found.push_back(std::move(rounding)); }
  void add(const RoundingProfile& /*profile*/) override {}
  void count_ops(int64_t count) override { shadowed_ops += count; }
};

TEST_F(Program, ASumThatStallsIsBlamedOnItsLineAndNotOnItsTerms) {
  Variable total = constant(0);
  for (int i = 0; i < 1000; ++i) total = run(2, "add", total, run(1, "mul", constant(1.1), constant(0.93)));
  print(run(3, "div", total, constant(1000)));
  ASSERT_EQ(found.size(), 1);
  EXPECT_EQ(found[0].site, 2);
  EXPECT_EQ(found[0].kind, RoundingKind::kAccumulation);
  EXPECT_NEAR(found[0].error, 0.5, 0.01);
  EXPECT_LT(found[0].error_after, 0.01);
}

TEST_F(Program, CancellationIsBlamedOnTheRoundingAndNamesTheSubtraction) {
  const Variable one = constant(1);
  print(run(2, "sub", run(1, "add", one, constant(0.005)), one));
  ASSERT_EQ(found.size(), 1);
  EXPECT_EQ(found[0].site, 1);
  EXPECT_EQ(found[0].amplifier, 2);
  EXPECT_EQ(found[0].kind, RoundingKind::kCancellation);
}

TEST_F(Program, AResidualIsNoFinding) {
  const Variable x = constant(1.37);
  const Variable y = constant(0.0113);
  const Variable residual = run(1, "sub", run(1, "sub", run(1, "add", x, y), x), y);
  ASSERT_NE(residual.real, 0);
  print(residual);
  EXPECT_TRUE(found.empty());
}

TEST_F(Program, ChaosIsNoFindingThoughItHasOneLine) {
  dtype = DType::kFloat32;
  for (int seed = 1; seed <= 8; ++seed) {
    Variable x = constant(seed / 9.1);
    for (int i = 0; i < 100; ++i)
      x = run(seed, "mul", run(seed, "mul", constant(3.9), x), run(seed, "sub", constant(1), x));
    print(x);
  }
  EXPECT_TRUE(found.empty());
}

TEST_F(Program, AValueThatChangedWithNoOpIsNoFinding) {
  Variable product = run(1, "mul", constant(1.1), constant(0.93));
  product.real = 7;
  print(product);
  EXPECT_TRUE(found.empty());
}

TEST_F(Program, EachOpIsRunOnceHoweverOftenItsResultIsRead) {
  dtype = DType::kFloat32;
  Variable total = constant(0);
  for (int i = 0; i < 500; ++i) {
    total = run(1, "add", total, constant(0.1));
    run(2, "mul", total, total);
    print(total);
  }
  EXPECT_EQ(runs, 500);
  EXPECT_EQ(shadowed_ops, 500);
}

TEST_F(Program, AnAccumulatorIsJudgedWhenItsHistoryGetsTooLong) {
  Variable total = constant(0);
  const Variable one = constant(1);
  while (shadow.ops_to_rest() == 0) total = run(1, "add", total, one);
  ASSERT_EQ(found.size(), 1);
  EXPECT_EQ(found[0].sink, RoundingSink::kAccumulator);
}

TEST(Budget, RestsAHundredTimesAsLongAsASampleCosts) {
  Budget budget(false);
  int64_t ops = 0;
  for (; !budget.is_sample_over(); ++ops) {
    budget.note_op();
    budget.note_work(1);
    if (ops % 100 == 99) budget.note_pass();
  }
  EXPECT_NEAR(static_cast<double>(ops), 60'200, 100);
  EXPECT_EQ(budget.end_sample(), 400 * ops);
  EXPECT_FALSE(budget.is_sample_over());
}

}  // namespace
}  // namespace whynan::shadow
