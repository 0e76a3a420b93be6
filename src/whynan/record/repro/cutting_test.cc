#include "whynan/record/repro/cutting.h"

#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "whynan/lineage/elements.h"
#include "whynan/record/repro/repro_cache.h"

namespace whynan {
namespace {

TEST(Cutting, KeepsTheElementsAroundTheIndexWhateverTheStrides) {
  std::mt19937 random(1);  // NOLINT(cert-msc51-cpp)
  const auto below = [&](int64_t end) { return static_cast<int64_t>(random() % end); };
  std::vector<float> memory(1 << 16);
  std::iota(memory.begin(), memory.end(), 0.0F);
  for (int trial = 0; trial < 300; ++trial) {
    Shape output;
    Shape index;
    Shape shape;
    Shape strides;
    for (int64_t axis = below(5); axis > 0; --axis) {
      output.push_back(1 + below(7));
      index.push_back(below(output.back()));
      shape.push_back(below(4) == 0 ? 1 : output.back());
      strides.push_back(below(2) == 0 ? 4 : 4 * (below(100) - 50));
    }
    const TensorView view{&memory[memory.size() / 2], DType::kFloat32, shape, strides};
    const auto tied = tie_to_output({&view, 1}, output, "", {.flags = op_flag::kElementwise}, {});
    const int64_t most = 4 + below(200);
    const Window window = window_around(tied, output, index, most);
    const TensorCopy part = copy_within(tied[0], window);
    ASSERT_LE(std::ssize(part.bytes), most);
    for (size_t axis = 0; axis < index.size(); ++axis) {
      ASSERT_GE(index[axis], window.start[axis]);
      ASSERT_LT(index[axis], window.start[axis] + window.shape[axis]);
    }
    const auto values = values_of({part.bytes.data(), part.dtype, part.shape}, window.shape);
    for (size_t position = 0; position < values.size(); ++position) {
      const Shape within = index_of(position, window.shape);
      int64_t whole = 0;
      for (size_t axis = 0; axis < within.size(); ++axis)
        whole = whole * output[axis] + window.start[axis] + within[axis];
      ASSERT_EQ(values[position], value_at(view, output, static_cast<size_t>(whole)));
    }
  }
}

TEST(ReproCache, KeepsTheLatestBirthAndSuspectsInBoundedMemory) {
  ReproCache cache;
  std::vector<Birth> births;
  for (uint64_t id = 1; id <= 200; ++id) {
    births.push_back({.id = id, .sequence = id, .site = 1, .step = static_cast<int64_t>(id)});
    cache.add({.birth = births.back(), .inputs = {{.bytes = std::string(100'000, 'x')}}});
    if (id == 5) cache.suspect(births.back());
  }
  EXPECT_NE(cache.find(births[4]), nullptr);
  EXPECT_NE(cache.find(births.back()), nullptr);
  const auto is_kept = [&](const Birth& birth) { return cache.find(birth) != nullptr; };
  EXPECT_EQ(std::count_if(births.begin(), births.end(), is_kept), 10);
  EXPECT_LT(cache.wanted_bytes(1), cache.wanted_bytes(2));
}

}  // namespace
}  // namespace whynan
