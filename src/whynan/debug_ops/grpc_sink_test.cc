#include "whynan/debug_ops/grpc_sink.h"

#include <gmock/gmock.h>

#include <deque>

#include "whynan/debug_ops/ops.h"

namespace whynan::tfdbg {
namespace {

using ::testing::ElementsAre;

std::vector<std::string> sent;
std::deque<std::string> replies;

struct ScriptedCall : GrpcCall {
  void send(std::string_view event) override { sent.emplace_back(event); }
  void stop_sending() override {}
  std::optional<std::string> receive() override {
    if (replies.empty()) return std::nullopt;
    std::string reply = replies.front();
    replies.pop_front();
    return reply;
  }
};

class GrpcSinkTest : public ::testing::Test {
 protected:
  GrpcSinkTest() {
    sent.clear();
    replies.clear();
    set_grpc_transport(
        [](const std::string&) -> std::unique_ptr<GrpcCall> { return std::make_unique<ScriptedCall>(); });
  }
  ~GrpcSinkTest() override { set_grpc_transport(nullptr); }

  void begin_run(GateState state) {
    replies = {encode_reply(std::array{GateChange{parse_watch_key("a:0:DebugIdentity"), state}})};
    sink_->begin_run({}, {});
    sent.clear();
  }

  std::shared_ptr<GrpcSink> sink_ = std::make_shared<GrpcSink>("grpc://localhost:1/path");
  Watch watch_{.tensor_name = "a", .sinks = {sink_}, .gated = true};
  tf::Tensor word_ = tf::Tensor::of_strings({1}, {"word"});
};

TEST_F(GrpcSinkTest, AGateLastsUntilTheServerChangesIt) {
  std::vector<size_t> counts;
  for (const GateState state :
       {GateState::kUnspecified, GateState::kReadOnly, GateState::kUnspecified, GateState::kDisabled}) {
    begin_run(state);
    identity(word_, watch_);
    counts.push_back(sent.size());
    sink_->end_run();
  }
  EXPECT_THAT(counts, ElementsAre(0, 1, 1, 0));
}

TEST_F(GrpcSinkTest, ABreakpointTakesOneReplyAndDiesWithItsServer) {
  begin_run(GateState::kReadWrite);
  replies = {""};
  identity(word_, watch_);
  EXPECT_TRUE(replies.empty());
  EXPECT_THROW(identity(word_, watch_), WriteError);
  replies = {""};  // only for the metadata
  EXPECT_THAT(identity(word_, watch_).strings, ElementsAre("word"));
}

TEST_F(GrpcSinkTest, StringsSplitBetweenElements) {
  begin_run(GateState::kReadOnly);
  EXPECT_THROW(identity(tf::Tensor::of_strings({2}, {"a", std::string(kChunkBytes, 'b')}), watch_),
               std::invalid_argument);
  EXPECT_TRUE(sent.empty());

  const std::vector<std::string> strings = {std::string(3'000'000, 'a'), "", std::string(3'000'000, 'b')};
  identity(tf::Tensor::of_strings({3}, strings), watch_);
  ASSERT_EQ(sent.size(), 2);
  const std::array chunks = {std::string(decode_chunk(sent[0]).bytes),
                             std::string(decode_chunk(sent[1]).bytes)};
  tf::Tensor joined;
  tf::decode(join_tensor_chunks(chunks), joined);
  EXPECT_TRUE(joined.strings == strings);
}

TEST(GrpcUrl, NeedsAHostAndAPort) {
  for (const char* url :
       {"grpc://", "grpc://host", "grpc://host:", "grpc://:1", "grpc://host:70000", "grpc://a:1b"})
    EXPECT_THROW(sink_for(url), std::invalid_argument) << url;
  EXPECT_NO_THROW(sink_for("grpc://[::1]:6064/run"));
}

}  // namespace
}  // namespace whynan::tfdbg
