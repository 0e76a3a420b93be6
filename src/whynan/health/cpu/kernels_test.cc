#include "whynan/health/cpu/kernels.h"

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <functional>
#include <random>

#include "whynan/health/plain_loop_test.h"
#include "whynan/tensor/float_format.h"

namespace whynan::cpu {
namespace {

using testing::expect_plain_loop;

// Enough values for the kernels that sum in float.
constexpr int64_t kLarge = 70001;

class EachType : public ::testing::TestWithParam<DType> {
 protected:
  // Each value is a bit pattern from `next`. For a complex type, `count` elements take twice as many.
  void fill(int64_t count, const std::function<uint64_t()>& next, int offset = 0) {
    const int value_size = info(part_).size;
    memory_.assign(offset + count * info(dtype_).size, std::byte{});
    for (size_t at = offset; at < memory_.size(); at += value_size) {
      const uint64_t bits = next();
      std::memcpy(&memory_[at], &bits, value_size);
    }
  }

  void expect_right(int64_t count, const std::function<uint64_t()>& next, int offset = 0) {
    fill(count, next, offset);
    expect_plain_loop(dtype_, memory_.data() + offset, count);
  }

  uint64_t any() { return random_(); }

  uint64_t finite() {
    while (true) {
      const uint64_t bits = random_();
      if (std::isfinite(load_element(part_, &bits))) return bits;
    }
  }

  // Within a few powers of two of 1.
  uint64_t ordinary() {
    if (!is_inexact(dtype_)) return random_() % 200 - 100;
    const uint64_t half = static_cast<uint64_t>(format_.bias - 1) << format_.mantissa_bits;
    return (half + random_() % (uint64_t{3} << format_.mantissa_bits)) | (random_() & format_.sign_bit());
  }

  // The patterns on either side of every boundary between classes.
  [[nodiscard]] std::vector<uint64_t> edges() const {
    const uint64_t sign = uint64_t{1} << (8 * info(part_).size - 1);
    std::vector<uint64_t> patterns;
    for (const uint64_t magnitude :
         {uint64_t{0}, uint64_t{1}, sign - 1, format_.smallest_normal() - 1, format_.smallest_normal(),
          format_.largest_finite(), format_.largest_finite() + 1, format_.largest_finite() + 2}) {
      patterns.insert(patterns.end(), {magnitude & ~sign, magnitude | sign});
    }
    return patterns;
  }

  const DType dtype_ = GetParam();
  const DType part_ = info(dtype_).part;
  const FloatFormat format_ = float_format(part_);
  std::mt19937_64 random_{1};
  std::vector<std::byte> memory_;
};

TEST_P(EachType, EveryShortLengthAndAlignment) {
  const std::vector<uint64_t> patterns = edges();
  for (int count = 0; count <= 330 && !HasFailure(); ++count) {
    const auto mixed = [&] { return any() % count == 0 ? patterns[any() % patterns.size()] : ordinary(); };
    expect_right(count, mixed, count % 67);
    expect_right(
        count, [&] { return finite(); }, count % 9);
  }
}

TEST_P(EachType, LongRuns) {
  const std::vector<uint64_t> patterns = edges();
  const uint64_t sign = uint64_t{1} << (8 * info(part_).size - 1);
  expect_right(
      kLarge, [&] { return any(); }, 1);
  expect_right(
      kLarge + 100, [&] { return finite(); }, 2);
  expect_right(
      kLarge + 200, [&] { return ordinary(); }, 3);
  expect_right(kLarge, [&] { return ordinary() | sign; });
  expect_right(kLarge, [&] { return ordinary() & ~sign; });
  expect_right(kLarge, [&] { return patterns[any() % patterns.size()]; });
  expect_right(kLarge, [&] { return any() % 4 | (any() & sign); });
  expect_right(kLarge, [&] { return any() % 2 == 0 ? ordinary() : (format_.largest_finite() + 1) | sign; });
  expect_right(kLarge, [&] { return format_.largest_finite() - any() % 2; });
}

TEST_P(EachType, OneEdgeAmongOrdinaryValuesAndTheReverse) {
  if (dtype_ != part_ || !is_inexact(dtype_)) return;
  for (const uint64_t edge : edges()) {
    for (const bool reverse : {false, true}) {
      auto place = static_cast<int64_t>(any() % kLarge);
      expect_right(kLarge, [&] { return (place-- == 0) != reverse ? edge : ordinary(); });
    }
  }
}

TEST_P(EachType, ReadsNothingOutsideTheTensor) {
  constexpr int64_t kSize = 1 << 16;  // whole pages on every system
  void* mapping = mmap(nullptr, 3 * kSize, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(mapping, MAP_FAILED);
  std::byte* readable = static_cast<std::byte*>(mapping) + kSize;
  ASSERT_EQ(mprotect(readable, kSize, PROT_READ), 0);
  for (const int64_t count : {1, 3, 31, 65, 256, 1000}) {
    expect_plain_loop(dtype_, readable, count);
    expect_plain_loop(dtype_, readable + kSize - count * info(dtype_).size, count);
  }
  munmap(mapping, 3 * kSize);
}

// Large tensors are read in four places at once. The edges go at the ends of those places.
TEST_P(EachType, CheckOfALargeTensor) {
  if (dtype_ != part_ || !is_inexact(dtype_)) return;
  const int size = info(dtype_).size;
  const int64_t quarter = (int64_t{4} << 20) / size;
  const int64_t count = 4 * quarter + 3;
  memory_.assign(count * size, std::byte{});
  std::vector<std::byte> planted(size);
  int64_t boundary = 0;
  for (const uint64_t edge : edges()) {
    const int64_t place = (boundary % 4 + 1) * quarter - 2 + boundary / 4;
    ++boundary;
    std::memcpy(&memory_[place * size], &edge, size);
    planted.insert(planted.end(), &memory_[place * size], &memory_[place * size] + size);
    Health wanted = testing::plain_loop(dtype_, planted.data(), boundary + 1);
    wanted.count = count;
    for (const Kernels* kernels : available_kernels()) {
      chosen_kernels = kernels;
      const Health got = check({memory_.data(), dtype_, {&count, 1}}, {.threads = 1});
      EXPECT_EQ(testing::checked_fields(got), testing::checked_fields(wanted)) << kernels->name;
    }
  }
  chosen_kernels = nullptr;
}

INSTANTIATE_TEST_SUITE_P(Kernels, EachType, ::testing::ValuesIn(testing::all_dtypes()),
                         [](const auto& test) { return std::string(whynan::info(test.param).name); });

TEST(Kernels, AreChosenByName) {
  const std::vector<const Kernels*> available = available_kernels();
  EXPECT_EQ(&kernels_named(""), available.front());
  for (const Kernels* kernels : available) EXPECT_EQ(&kernels_named(kernels->name), kernels);
  EXPECT_THROW(kernels_named("mmx"), std::invalid_argument);
}

}  // namespace
}  // namespace whynan::cpu
