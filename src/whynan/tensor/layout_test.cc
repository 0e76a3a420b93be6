#include "whynan/tensor/layout.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

namespace whynan {
namespace {

struct Visited {
  std::vector<int32_t> values;
  std::vector<const std::byte*> runs;

  void add(const Layout& layout, int64_t begin, int64_t end) {
    const auto visitor = [](void* context, const std::byte* run, int64_t count) {
      auto& [values, runs] = *static_cast<Visited*>(context);
      runs.push_back(run);
      values.resize(values.size() + count);
      std::memcpy(&values[values.size() - count], run, count * sizeof(int32_t));
    };
    layout.visit(begin, end, visitor, this);
  }
};

std::vector<int32_t> sorted_elements(const TensorView& tensor) {
  std::vector<int32_t> elements(element_count(tensor.shape));
  for (size_t flat = 0; flat < elements.size(); ++flat) {
    const auto* at = static_cast<const std::byte*>(tensor.data);
    auto rest = static_cast<int64_t>(flat);
    for (size_t axis = 0; axis < tensor.shape.size(); ++axis) {
      at += rest % tensor.shape[axis] * tensor.strides[axis];
      rest /= tensor.shape[axis];
    }
    std::memcpy(&elements[flat], at, sizeof(int32_t));
  }
  std::sort(elements.begin(), elements.end());
  return elements;
}

TEST(Layout, VisitsEveryElementWhateverTheStrides) {
  std::vector<int32_t> memory(1 << 21);
  std::iota(memory.begin(), memory.end(), 0);
  const Shape extents = {1, 2, 3, 7, 600};
  const Shape steps = {0, 4, -4, 8, 12, -28, 5, 2400, -1000};
  std::mt19937 random(1);
  for (int trial = 0; trial < 1000; ++trial) {
    Shape shape;
    Shape strides;
    for (uint32_t rank = random() % 5; shape.size() < rank && element_count(shape) < 50;) {
      shape.push_back(extents[random() % extents.size()]);
      strides.push_back(steps[random() % steps.size()]);
    }
    const TensorView tensor{&memory[memory.size() / 2], DType::kInt32, shape, strides};
    const Layout layout(tensor);
    const auto cut = static_cast<int64_t>(random()) % (layout.count() + 1);
    Visited visited;
    for (int64_t repeat = 0; repeat < layout.repeats(); ++repeat) {
      visited.add(layout, 0, cut);
      visited.add(layout, cut, layout.count());
    }
    std::sort(visited.values.begin(), visited.values.end());
    ASSERT_EQ(visited.values, sorted_elements(tensor)) << "trial " << trial;
  }
}

TEST(Layout, ReadsAPermutedAndFlippedTensorInPlaceAsOneRun) {
  const std::vector<int32_t> memory(48);
  const Shape shape = {4, 1, 2, 3};
  const Shape strides = {8, 1000, -96, 32};
  const Layout layout({&memory[24], DType::kComplex64, shape, strides});
  Visited visited;
  visited.add(layout, 0, layout.count());
  EXPECT_EQ(layout.dtype(), DType::kFloat32);
  EXPECT_EQ(visited.values.size(), 48U);
  EXPECT_EQ(visited.runs, std::vector{reinterpret_cast<const std::byte*>(memory.data())});
}

TEST(Layout, RejectsImpossibleTensors) {
  const float value = 0;
  const auto build = [](const void* data, DType dtype, const Shape& shape, const Shape& strides = {}) {
    return Layout({data, dtype, shape, strides}).count();
  };
  EXPECT_THROW(build(&value, DType::kUnknown, {1}), std::invalid_argument);
  EXPECT_THROW(build(&value, DType::kFloat32, {-1, -1}), std::invalid_argument);
  EXPECT_THROW(build(&value, DType::kFloat32, {1, 1}, {4}), std::invalid_argument);
  EXPECT_THROW(build(&value, DType::kFloat32, {INT64_MAX, 2}, {0, 0}), std::invalid_argument);
  EXPECT_THROW(build(nullptr, DType::kFloat32, {1}), std::invalid_argument);
  EXPECT_EQ(build(nullptr, DType::kFloat32, {INT64_MAX, 2, 0}), 0);
}

}  // namespace
}  // namespace whynan
