#include "whynan/health/difference.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "whynan/health/cpu/kernels.h"

namespace whynan {
namespace {

TEST(Difference, AgreesWithAPlainLoopOnEveryInstructionSet) {
  std::mt19937 random(1);
  for (const int64_t count : {1, 2, 7, 8, 9, 511, 512, 513, 3001}) {
    std::vector<float> values(count);
    std::vector<double> references(count);
    double error = 0;
    double squares = 0;
    double largest = 0;
    int64_t finite = 0;
    int64_t unequal = 0;
    for (int64_t i = 0; i < count; ++i) {
      references[i] = i % 3 == 0 ? static_cast<double>(i + 1) : std::normal_distribution(2.0, 5.0)(random);
      values[i] = static_cast<float>(references[i]);
      if (i % 11 == 5) values[i] = NAN;
      if (i % 13 == 6) references[i] = -std::numeric_limits<double>::infinity();
      if (!std::isfinite(values[i]) || !std::isfinite(references[i])) continue;
      ++finite;
      unequal += values[i] != references[i] ? 1 : 0;
      error += std::pow(values[i] - references[i], 2);
      squares += references[i] * references[i];
      largest = std::max(largest, std::abs(references[i]));
    }
    for (const cpu::Kernels* kernels : cpu::available_kernels()) {
      SCOPED_TRACE(std::string(kernels->name) + " " + std::to_string(count));
      cpu::chosen_kernels = kernels;
      const Shape shape{count};
      const Difference found =
          difference({values.data(), DType::kFloat32, shape}, {references.data(), DType::kFloat64, shape});
      EXPECT_EQ(found.count, finite);
      EXPECT_EQ(found.unequal, unequal);
      EXPECT_EQ(found.largest_reference, largest);
      EXPECT_NEAR(found.error, std::sqrt(error / static_cast<double>(finite)), 1e-18);
      EXPECT_NEAR(found.reference_size, std::sqrt(squares / static_cast<double>(finite)), 1e-9);
    }
  }
  cpu::chosen_kernels = nullptr;
}

TEST(Difference, ReadsOnlyTheElementsOfAView) {
  const std::vector<int64_t> values{1, 50, 3, 60, 5, 70};
  const std::vector<float> references{1, 0, 3, 0, 8, 0};
  const Shape shape{3};
  const Shape strides{16};
  const Shape reference_strides{8};
  const Difference found = difference({values.data(), DType::kInt64, shape, strides},
                                      {references.data(), DType::kFloat32, shape, reference_strides});
  EXPECT_EQ(found.unequal, 1);
  EXPECT_DOUBLE_EQ(found.error, std::sqrt(3.0));
  EXPECT_DOUBLE_EQ(found.reference_mean, 4);
}

}  // namespace
}  // namespace whynan
