#include "whynan/debug_ops/ops.h"

#include <gmock/gmock.h>

#include <cmath>

namespace whynan::tfdbg {
namespace {

using ::testing::ElementsAre;

struct Recorded : DebugSink {
  std::string open_key;
  std::vector<std::string> keys;

  [[nodiscard]] bool is_open(std::string_view watch_key) const override { return watch_key == open_key; }
  void publish(const WatchKey& key, const tf::Tensor&, int64_t) override { keys.push_back(key.text()); }
};

const std::array<float, 4> kValues = {1, NAN, 3, 4};
const Shape kShape = {2, 2};
const Shape kTransposed = {4, 8};
const tf::Tensor kInput = tf::Tensor::borrow({kValues.data(), DType::kFloat32, kShape, kTransposed});

TEST(DebugOps, AGatedOpPublishesOnlyWhereItIsEnabled) {
  const auto open = std::make_shared<Recorded>();
  const auto closed = std::make_shared<Recorded>();
  open->open_key = "a/b:1:DebugNanCount";
  const Watch watch{.tensor_name = "a/b:1", .sinks = {open, closed}, .gated = true};
  EXPECT_THAT(nan_count(kInput, watch).shape, ElementsAre(1));
  EXPECT_THAT(identity(kInput, watch).shape, ElementsAre(0));
  EXPECT_THAT(numeric_summary(kInput, {}, watch).shape, ElementsAre(0));
  EXPECT_THAT(open->keys, ElementsAre(open->open_key));
  EXPECT_TRUE(closed->keys.empty());
}

TEST(DebugOps, CopyTakesASnapshotOnlyForAnEnabledOp) {
  const std::vector<std::string> gated = {"DebugIdentity;grpc://localhost:1;1"};
  EXPECT_EQ(copy(kInput, "x", gated).view().data, kValues.data());
  const std::vector<std::string> enabled = {gated[0],
                                            "DebugNumericSummary(lower_bound=1;upper_bound=2);file://dump;1"};
  const tf::Tensor snapshot = copy(kInput, "x", enabled);
  ASSERT_NE(snapshot.view().data, kValues.data());
  EXPECT_EQ(static_cast<const float*>(snapshot.view().data)[1], 3);
  EXPECT_FALSE(copy(tf::Tensor::uninitialized(1, {2}), "x", enabled).initialized);
  EXPECT_THAT(copy(tf::Tensor::of_strings({1}, {"text"}), "x", enabled).strings, ElementsAre("text"));
}

}  // namespace
}  // namespace whynan::tfdbg
