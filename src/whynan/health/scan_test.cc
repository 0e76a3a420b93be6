#include "whynan/health/scan.h"

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <random>

#include "whynan/health/plain_loop_test.h"

namespace whynan {
namespace {

constexpr float kInf = std::numeric_limits<float>::infinity();

int hosted_tasks = 0;

void host_pool(int count, void (*task)(void*, int), void* context) {
  hosted_tasks += count;
  for (int index = count; index-- > 0;) task(context, index);
}

std::vector<float> noise(int64_t count) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal(3, 2);
  std::vector<float> values(count);
  for (float& value : values) value = random() % 5000 == 0 ? -kInf : normal(random);
  return values;
}

TEST(Scan, RankZeroAndEmpty) {
  const float value = -1.5;
  const Health one = testing::plain_loop(DType::kFloat32, &value, 1);
  testing::expect_summary(summarize({&value, DType::kFloat32}), one);
  EXPECT_EQ(testing::checked_fields(check({&value, DType::kFloat32})), testing::checked_fields(one));
  EXPECT_EQ(check({&value, DType::kFloat32}).known, Health::kChecked);

  const Shape shape = {3, 0};
  const Health none = testing::plain_loop(DType::kFloat32, nullptr, 0);
  testing::expect_summary(summarize({nullptr, DType::kFloat32, shape}), none);
  EXPECT_EQ(testing::checked_fields(check({nullptr, DType::kFloat32, shape})), testing::checked_fields(none));
}

TEST(Scan, StridedViews) {
  const std::vector<float> memory = noise(1 << 20);
  const float* middle = &memory[memory.size() / 2];
  const Shape shape = {150, 700};
  for (const auto& [row_step, step] :
       {std::pair{700, 1}, {1, 150}, {-701, -1}, {2000, 2}, {0, 1}, {1, 1}, {0, 0}}) {
    std::vector<float> copy;
    for (int64_t i = 0; i < element_count(shape); ++i) {
      copy.push_back(middle[i / shape[1] * row_step + i % shape[1] * step]);
    }
    const Health wanted = testing::plain_loop(DType::kFloat32, copy.data(), element_count(shape));
    const Shape strides = {int64_t{4} * row_step, int64_t{4} * step};
    const TensorView tensor{middle, DType::kFloat32, shape, strides};
    for (const ScanOptions options : {ScanOptions{1}, ScanOptions{3, host_pool}}) {
      testing::expect_summary(summarize(tensor, options), wanted);
      EXPECT_EQ(testing::checked_fields(check(tensor, options)), testing::checked_fields(wanted));
    }
  }
}

TEST(Scan, AnyNumberOfThreads) {
  const int64_t count = 1200007;
  std::vector<float> values = noise(count);
  values.back() = kInf;
  testing::expect_plain_loop(DType::kFloat32, values.data(), count);
  for (const int threads : {2, 7, 1000}) {
    testing::expect_plain_loop(DType::kFloat32, values.data(), count, {threads, host_pool});
  }
}

TEST(Scan, UsesTheHostsPoolFrom256KB) {
  const std::vector<float> values(65536);
  for (const auto& [count, tasks] : {std::pair<int64_t, int>{65535, 0}, {65536, 2}}) {
    hosted_tasks = 0;
    check({values.data(), DType::kFloat32, {&count, 1}}, {8, host_pool});
    EXPECT_EQ(hosted_tasks, tasks);
  }
}

TEST(Scan, MoreThanTwoToThe32Elements) {
  const int64_t count = (int64_t{1} << 32) + 77;
  void* mapping =
      mmap(nullptr, count, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(mapping, MAP_FAILED);
#ifdef MADV_HUGEPAGE
  madvise(mapping, count, MADV_HUGEPAGE);  // fewer faults
#endif
  auto* bytes = static_cast<uint8_t*>(mapping);
  bytes[count - 1000] = 0xC0;  // -2
  bytes[count - 1] = 0x7C;     // +inf
  const TensorView tensor{bytes, DType::kFloat8E5M2, {&count, 1}};
  const Health summary = summarize(tensor, {.threads = 1});
  EXPECT_EQ(std::tuple(summary.zero, summary.negative, summary.pos_inf, summary.min),
            std::tuple(count - 2, 1, 1, -2));
  EXPECT_NEAR(summary.mean * static_cast<double>(count), -2, 1e-6);
  EXPECT_EQ(testing::checked_fields(check(tensor)), std::tuple(count, false, false, true, 2));
  munmap(mapping, count);
}

TEST(Scan, RejectsWhatItCannotRead) {
  const float value = 0;
  for (const auto scan : {check, summarize}) {
    EXPECT_THROW(scan({&value, DType::kUnknown}, {}), std::invalid_argument);
    EXPECT_THROW(scan({&value, static_cast<DType>(99)}, {}), std::invalid_argument);
    EXPECT_THROW(scan({nullptr, DType::kFloat32}, {}), std::invalid_argument);
  }
}

}  // namespace
}  // namespace whynan
