#include "whynan/health/cpu/summarizer.h"

#include <gtest/gtest.h>

#include <cfenv>
#include <functional>
#include <random>

#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include "whynan/health/plain_loop_test.h"

namespace whynan::cpu {
namespace {

template <typename T>
class Moments : public ::testing::Test {
 protected:
  using Limits = std::numeric_limits<T>;
  static constexpr DType kType = sizeof(T) == 4 ? DType::kFloat32 : DType::kFloat64;

  void expect_right(const std::function<double(int)>& value_at) {
    for (const int count : {5000, 65536, 150001}) {
      std::vector<T> values(count);
      for (int i = 0; i < count; ++i) values[i] = static_cast<T>(value_at(i));
      testing::expect_plain_loop(kType, values.data(), count);
    }
  }

  double noise() { return normal_(random_); }

 private:
  std::mt19937 random_{1};
  std::normal_distribution<double> normal_;
};

using Reals = ::testing::Types<float, double>;
TYPED_TEST_SUITE(Moments, Reals);

TYPED_TEST(Moments, MeanFarFromZero) {
  for (const double mean : {0.4, 0.6, 10.0, -1e3, 1e6, 1e7, 1e15}) {
    this->expect_right([&](int) { return mean + this->noise(); });
  }
  this->expect_right([](int i) { return 1 + (i == 4321 ? TestFixture::Limits::epsilon() : 0); });
  this->expect_right([](int) { return 0.1; });
}

TYPED_TEST(Moments, OutliersAndSteps) {
  for (const int place : {0, 4999}) {
    // 4096^2 is where a float stops noticing the 1 that is added to it.
    for (const double outlier : {4096.0, 5792.0, -1e12, 1e38}) {
      this->expect_right([&](int i) { return i == place ? outlier : i % 2 * 2 - 1; });
    }
  }
  this->expect_right([](int i) { return i; });
  this->expect_right([](int i) { return i % 3 == 0 ? 0.1 : 0.7; });
  this->expect_right([&](int i) { return (i / 4096 % 2 == 0 ? 1e6 : 0) + this->noise(); });
  this->expect_right([&](int i) { return std::ldexp(this->noise(), i / 4096 % 3 * 100 - 100); });
}

TYPED_TEST(Moments, NearTheLimits) {
  using Limits = typename TestFixture::Limits;
  const std::array<double, 6> sizes = {Limits::max() / 16,  1e20, 1e-20, Limits::min(), Limits::min() / 64,
                                       Limits::denorm_min()};
  for (const double size : sizes) {
    this->expect_right([&](int) { return size * this->noise(); });
    this->expect_right([&](int) { return size * (1 + 1e-6 * this->noise()); });
    this->expect_right([&](int i) { return i % 2 == 0 ? -Limits::infinity() : size * (3 + this->noise()); });
  }
  this->expect_right([](int i) { return i % 2 == 0 ? Limits::max() : Limits::lowest(); });
}

TEST(Moments, CloseIntegersBeyondWhatADoubleHolds) {
  std::vector<int64_t> values(5000);
  for (size_t i = 0; i < values.size(); ++i) values[i] = (int64_t{1} << 56) + 1 + static_cast<int64_t>(i % 3);
  testing::expect_plain_loop(DType::kInt64, values.data(), 5000);
}

TEST(FloatEnvironment, NeitherMattersNorChanges) {
  std::mt19937_64 random(1);
  std::vector<uint64_t> words(40000);
  for (uint64_t& word : words) word = random() & 0x8003800380038003;  // subnormal in every type
  words[77] = 0x7FF000017F817C01;                                     // a signalling NaN in most
  for (const DType dtype : testing::all_dtypes()) {
    const auto count = static_cast<int64_t>(words.size() * sizeof(uint64_t) / info(dtype).size);
    const TensorView tensor{words.data(), dtype, {&count, 1}};
    const Health wanted = testing::plain_loop(dtype, words.data(), count);

    std::fesetround(FE_UPWARD);
    std::feclearexcept(FE_ALL_EXCEPT);
#ifdef __SSE__
    constexpr unsigned kFlushAndDenormalsAreZero = 0x8040;
    const unsigned hostile = (_mm_getcsr() | kFlushAndDenormalsAreZero) & ~_MM_MASK_MASK;  // and every trap
    _mm_setcsr(hostile);
#endif
    const Health summary = summarize(tensor);
    const Health checked = check(tensor);
#ifdef __SSE__
    EXPECT_EQ(_mm_getcsr(), hostile);
#endif
    EXPECT_EQ(std::fegetround(), FE_UPWARD);
    EXPECT_EQ(std::fetestexcept(FE_ALL_EXCEPT), 0);
    std::fesetenv(FE_DFL_ENV);

    SCOPED_TRACE(info(dtype).name);
    testing::expect_summary(summary, wanted);
    EXPECT_EQ(testing::checked_fields(checked), testing::checked_fields(wanted));
  }
}

}  // namespace
}  // namespace whynan::cpu
