#include "whynan/health/device/prober.h"

#include <numeric>
#include <random>

#include "whynan/health/device/backends_test.h"
#include "whynan/health/plain_loop_test.h"
#include "whynan/tensor/walk.h"

namespace whynan::device {
namespace {

using testing::checked_fields;
using testing::expect_summary;
using testing::plain_loop;
using testing::Spy;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

class Probes : public testing::OnEachBackend {
 protected:
  Result probe(const Request& request) {
    if (!prober_) prober_.emplace(backend(), 2);
    EXPECT_EQ(prober_->add({}, request), request.subjects.size());
    const Result* result = prober_->wait();
    prober_->pop();
    EXPECT_NE(result, nullptr) << prober_->failure();
    return result != nullptr ? *result : Result{};
  }

  Health scan(const TensorView& view, Depth depth) {
    const Subject subject{view, depth};
    return health_of(probe({{&subject, 1}}).readings[0], view);
  }

  void expect_health(const TensorView& view, const Health& wanted) {
    SCOPED_TRACE(::testing::Message() << wanted.count << " of " << info(view.dtype).name);
    EXPECT_EQ(checked_fields(scan(view, Depth::kCheck)), checked_fields(wanted));
    expect_summary(scan(view, Depth::kSummary), wanted);
    // A NaN beside it has it examined, which is another way through its values.
    const std::vector<Subject> subjects = {{{nan(), DType::kFloat32}, Depth::kCheck}, {view}};
    expect_summary(health_of(probe({subjects, true}).readings[1], view), wanted);
  }

  template <class T>
  void expect_plain_loop(DType dtype, const std::vector<T>& values) {
    const int64_t count = std::ssize(values) * static_cast<int64_t>(sizeof(T)) / info(dtype).size;
    expect_health({upload(values), dtype, {&count, 1}}, plain_loop(dtype, values.data(), count));
  }

  std::vector<uint8_t> random_bytes(int64_t count) {
    std::vector<uint8_t> bytes(count);
    for (uint8_t& byte : bytes) byte = random_() % 4 == 0 ? -(random_() % 2) : random_();
    return bytes;
  }

  std::mt19937 random_{7};

 private:
  const void* nan() { return nan_ = nan_ != nullptr ? nan_ : upload(std::vector{kNan}); }

  const void* nan_ = nullptr;
  std::optional<Prober> prober_;
};
WHYNAN_ON_EACH_BACKEND(Probes);

TEST_P(Probes, EveryTypeLengthAndAlignment) {
  for (const DType dtype : testing::all_dtypes()) {
    const int64_t size = info(dtype).size;
    const std::vector<uint8_t> bytes = random_bytes(70'020 * size);
    const std::byte* copy = upload(bytes);
    for (const int64_t count : {0, 1, 2, 7, 15, 16, 17, 33, 255, 1000, 70'001}) {
      const auto skipped = static_cast<int64_t>(random_() % 17) * size;
      expect_health({copy + skipped, dtype, {&count, 1}}, plain_loop(dtype, bytes.data() + skipped, count));
    }
  }
}

TEST_P(Probes, EveryPatternOfTheByteFormatsAlone) {
  for (const DType dtype : testing::all_dtypes()) {
    for (int bits = 0; bits < 256 && info(dtype).size == 1 && is_inexact(dtype); ++bits)
      expect_plain_loop(dtype, std::vector<uint8_t>(17, bits));
  }
}

TEST_P(Probes, AnyStrides) {
  const std::vector<DType> dtypes = testing::all_dtypes();
  const std::vector<uint8_t> bytes = random_bytes(8 << 20);
  const std::byte* copy = upload(bytes);
  for (int round = 0; round < 400; ++round) {
    const DType dtype = dtypes[random_() % dtypes.size()];
    Shape shape(1 + random_() % 3);
    Shape strides(shape.size());
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      shape[axis] = std::array{1, 2, 3, 16, 32}[random_() % 5];
      strides[axis] = std::array{0, 1, 1, -1, 3, 32, 48, -64, 2048}[random_() % 9] * info(dtype).size;
    }
    const int64_t middle = (4 << 20) + static_cast<int64_t>(random_() % 2) * info(dtype).size;
    std::vector<uint8_t> dense;
    walk({nullptr, dtype, shape, strides}, shape, [&](size_t, int64_t offset) {
      dense.insert(dense.end(), &bytes[middle + offset], &bytes[middle + offset + info(dtype).size]);
      return true;
    });
    expect_health({copy + middle, dtype, shape, strides},
                  plain_loop(dtype, dense.data(), element_count(shape)));
  }
}

TEST_P(Probes, MomentsSurviveHardValues) {
  std::normal_distribution<double> normal;
  for (const auto& [mean, deviation] :
       {std::pair{1e12, 1.0}, {0, 1e300}, {1e-310, 1e-312}, {0, 0x1p400}, {0, 0x1p-400}}) {
    std::vector<double> values(50'000);
    for (double& value : values) value = mean + deviation * normal(random_);
    expect_plain_loop(DType::kFloat64, values);
    values[0] = 1e30;
    expect_plain_loop(DType::kFloat64, values);
  }
  std::vector<float> values(600'000);
  for (float& value : values) value = static_cast<float>(1e6 + normal(random_));
  expect_plain_loop(DType::kFloat32, values);
}

TEST_P(Probes, CountsPast32Bits) {
  const Shape shape = {int64_t{1} << 33, 2};
  const Shape strides = {0, 4};
  const Health health =
      scan({upload(std::vector{kNan, 2.0F}), DType::kFloat32, shape, strides}, Depth::kSummary);
  EXPECT_EQ(std::tuple(health.nan, health.positive, health.mean), std::tuple(shape[0], shape[0], 2.0));
}

TEST_P(Probes, AFiniteOpIsNotExamined) {
  const Shape shape = {2};
  const std::vector<Subject> subjects = {
      {{upload(std::vector{1.0F, -3.0F}), DType::kFloat32, shape}, Depth::kCheck},
      {{upload(std::vector{kNan, kNan}), DType::kFloat32, shape}}};
  const Result result = probe({subjects, true, 2});
  EXPECT_EQ(health_of(result.readings[0], subjects[0].view).largest, 3);
  EXPECT_EQ(result.readings[1].depth, Depth::kNone);
  EXPECT_EQ(result.witness_count, 0);
}

TEST_P(Probes, KeepsTheOperandsOfEachPatternsFirstElement) {
  for (const int64_t rows : {5, 200'000}) {  // by the scan's own last block, and by a second launch
    const Shape shape = {rows, 3};
    const Shape transposed = {4, 4 * rows};
    const Shape one_row = {3};
    const std::vector<float> divisors = {2, 0, kInfinity};
    std::vector<float> numerators(rows * 3, 6);
    std::vector<float> quotients(rows * 3);
    numerators[rows + rows - 2] = numerators[rows + rows - 1] = 0;
    for (int64_t at = 0; at < rows * 3; ++at)
      quotients[at] = numerators[at % 3 * rows + at / 3] / divisors[at % 3];
    const std::vector<Subject> subjects = {{{upload(quotients), DType::kFloat32, shape}, Depth::kCheck},
                                           {{upload(numerators), DType::kFloat32, shape, transposed}},
                                           {{upload(divisors), DType::kFloat32, one_row}}};
    for (int again = 0; again < 2; ++again) {
      const Result result = probe({subjects, true, 3});
      const int64_t first_nan = (rows - 2) * 3 + 1;
      EXPECT_EQ(result.readings[0].tally.first[kNanClass], first_nan);
      EXPECT_EQ(result.readings[0].tally.bad[kPosInfClass], rows - 2);
      EXPECT_TRUE(std::isnan(load_element(DType::kFloat32, &result.readings[0].first_nan)));
      std::vector<std::tuple<int64_t, double, double>> seen;
      for (const Witness& witness : std::span(result.witnesses, result.witness_count)) {
        seen.emplace_back(witness.position, load_element(DType::kFloat32, &witness.bits[1]),
                          load_element(DType::kFloat32, &witness.bits[2]));
      }
      EXPECT_EQ(seen, (decltype(seen){{first_nan, 0, 0}, {1, 6, 0}, {2, 6, kInfinity}}));
    }
  }
}

TEST_P(Probes, SmallTensorsShareALaunchAndTheRingWraps) {
  Spy spy(backend());
  Prober prober(spy, 40);
  std::vector<float> values(3 * kMaxParts);
  std::iota(values.begin(), values.end(), 1.0F);
  const std::byte* copy = upload(values);
  for (int round = 0; round < 3; ++round) {
    for (int index = 0; index < kMaxParts; ++index) {
      const Subject subject{{copy + (round * kMaxParts + index) * 4, DType::kFloat32}, Depth::kCheck};
      prober.add({}, {{&subject, 1}});
    }
    for (int index = 0; index < kMaxParts; ++index, prober.pop()) {
      EXPECT_EQ(health_of(prober.wait()->readings[0], {copy, DType::kFloat32}).largest,
                values[round * kMaxParts + index]);
    }
    EXPECT_EQ(spy.launches, round + 1);
  }
}

TEST_P(Probes, ADeadDeviceEndsTheWait) {
  Spy spy(backend());
  spy.is_dead = true;
  Prober prober(spy, 2);
  const Subject subject{{upload(std::vector{1.0F}), DType::kFloat32}, Depth::kCheck};
  prober.add({}, {{&subject, 1}});
  EXPECT_EQ(prober.wait(), nullptr);
  EXPECT_EQ(prober.failure(), "the GPU failed");
}

TEST_P(Probes, RefusesMisalignedElements) {
  EXPECT_THROW(scan({upload(std::vector{1.0F, 2.0F}) + 1, DType::kFloat32}, Depth::kCheck),
               std::invalid_argument);
}

}  // namespace
}  // namespace whynan::device
