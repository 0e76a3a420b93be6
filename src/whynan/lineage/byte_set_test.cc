#include "whynan/lineage/byte_set.h"

#include <gtest/gtest.h>

#include <random>
#include <set>

namespace whynan {
namespace {

std::set<int64_t> listed(const ByteSet& set) {
  std::set<int64_t> bytes;
  for (const ByteRange& range : set.ranges()) {
    for (int64_t byte = range.low; byte < range.high; ++byte) bytes.insert(byte);
  }
  return bytes;
}

TEST(ByteSet, AgreesWithAListOfBytesForAnyStrides) {
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
  ByteSet set;
  std::set<int64_t> expected;
  for (int round = 0; round < 500; ++round) {
    const Shape shape{below(5), 1 + below(4), 1 + below(3)};
    const Shape strides{2 * (below(20) - 5), 2 * below(7), 2 * below(3)};
    const TensorView view{nullptr, DType::kFloat16, shape, strides};
    const int64_t start = 100 + 2 * below(50);
    const bool adds = below(2) == 0;
    const ByteSet part = ByteSet::of(view, start).value_or(ByteSet());
    adds ? set.add(part) : set.remove(part);
    walk(view, shape, [&](size_t, int64_t offset) {
      for (const int64_t byte : {start + offset, start + offset + 1}) {
        adds ? void(expected.insert(byte)) : void(expected.erase(byte));
      }
      EXPECT_EQ(set.covers({start + offset, start + offset + 2}), adds);
      return true;
    });
    ASSERT_EQ(listed(set), expected);
    ASSERT_EQ(set.bytes(), std::ssize(expected));
  }
}

TEST(ByteSet, ALargeTableIsOneRangeAndItsColumnIsRefused) {
  const Shape table{1 << 30, 8};
  EXPECT_EQ(ByteSet::of({nullptr, DType::kFloat32, table}, 0).value_or(ByteSet()).ranges().size(), 1);
  const Shape column{1 << 30};
  const Shape strides{32};
  EXPECT_FALSE(ByteSet::of({nullptr, DType::kFloat32, column, strides}, 0));
}

}  // namespace
}  // namespace whynan
