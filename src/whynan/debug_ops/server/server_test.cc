#include <gmock/gmock.h>
#include <unistd.h>

#include <cstring>
#include <numeric>
#include <random>

#include "whynan/debug_ops/server/stream.h"

namespace whynan::tfdbg {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

std::vector<std::string> events_of(const std::string& node, size_t count, int64_t time = 1) {
  std::vector<int32_t> values(count);
  std::iota(values.begin(), values.end(), 0);
  const Shape shape = {std::ssize(values)};
  std::vector<std::string> events;
  send_in_chunks({.node = node, .debug_op = "DebugIdentity"},
                 tf::Tensor::borrow({values.data(), DType::kInt32, shape}), time,
                 [&](std::string_view event) { events.emplace_back(event); });
  return events;
}

std::string graph_chunk(std::string text) { return tf::encode(tf::Event{.graph_def = std::move(text)}); }

class ServerTest : public testing::Test {
 protected:
  ~ServerTest() override { std::filesystem::remove_all(folder_); }

  // Returns the client's number.
  int64_t run(const CoreMetadata& metadata, const std::string& host = "here") {
    const std::shared_ptr<Client> client = server_.join(host, metadata);
    server_.leave(*client);
    return client->number();
  }

  std::filesystem::path folder_ = testing::TempDir() + "whynan-server-" + std::to_string(getpid());
  Server server_{
      folder_, {[](const std::string&) {}, [](Trace&) {}}, {.disk = 20'000'000, .open_chunks = 10'000'000}};
  Stream stream_{server_, "here"};
};

TEST_F(ServerTest, ChunksMayComeInAnyOrderAndBetweenOthers) {
  const std::vector<std::string> large = events_of("large", 2'100'000);
  ASSERT_EQ(large.size(), 3);
  for (const std::string& event : {large[2], events_of("small", 1, 2)[0], large[0], large[1]})
    EXPECT_FALSE(stream_.receive(event));
  const V1Dump dump = read_v1_dump(folder_);
  ASSERT_EQ(dump.tensors.size(), 2);
  dump.tensors[0].read([](const tf::Tensor& tensor) {
    std::vector<int32_t> expected(2'100'000);
    std::iota(expected.begin(), expected.end(), 0);
    EXPECT_EQ(std::memcmp(tensor.view().data, expected.data(), expected.size() * 4), 0);
  });
}

TEST_F(ServerTest, OpenChunksAreLimitedAndFreedWithTheirStream) {
  for (int round = 0; round < 2; ++round) {
    Stream greedy(server_, "here");
    greedy.receive(events_of("a", 2'000'000)[0]);
    greedy.receive(events_of("b", 2'000'000)[0]);
    EXPECT_THAT([&] { greedy.receive(events_of("c", 2'000'000)[0]); },
                ThrowsMessage<Error>(HasSubstr("10000000 bytes")));
  }
  for (size_t hash = 0; hash < ChunkAssembler::kMaxOpen; ++hash)
    stream_.receive(graph_chunk(std::to_string(hash) + ",cpu,1|0|2|"));
  EXPECT_THAT([&] { stream_.receive(graph_chunk("more,cpu,1|0|2|")); },
              ThrowsMessage<Error>(HasSubstr("at most 256")));
}

TEST_F(ServerTest, BadChunksAreRefused) {
  stream_.receive(graph_chunk("7,cpu,1|0|2|"));
  for (const char* text : {"7,cpu,1|0|2|", "7,cpu,1|1|3|", "8,cpu,1|2|2|", "8,cpu,1|-1|2|", "8,cpu,1|0|0|",
                           "8,cpu", "8,cpu,x|0|1|", "8,cpu,1|0|1|\xff\xff"}) {
    EXPECT_THROW(stream_.receive(graph_chunk(text)), Error) << text;
  }
}

TEST_F(ServerTest, DamagedEventsThrowNothingButError) {
  const std::array originals = {events_of("a/b", 3)[0], metadata_event({.output_names = {"a/b:0"}}),
                                graph_chunk("7,cpu,1|0|1|\x0a\x0d\x0a\x03"
                                            "a/b\x12\x03Log\x1a\x01x")};
  std::minstd_rand random(1);
  int refused = 0;
  for (int round = 0; round < 1000; ++round) {
    Stream stream(server_, "here");
    std::array events = {originals[2], originals[1], originals[0]};
    std::string& damaged = events[random() % 3];
    damaged[random() % damaged.size()] = static_cast<char>(random());
    try {
      for (const std::string& event : events) stream.receive(event);
    } catch (const Error&) {
      ++refused;
    }
    stream.finish();
  }
  EXPECT_GT(refused, 100);
  EXPECT_LT(refused, 1000);
}

TEST_F(ServerTest, RunsAreSortedByTheirCounters) {
  const auto of = [](int64_t index, int64_t step, const std::string& fetch, const std::string& path = "") {
    return CoreMetadata{
        .session_run_index = index, .executor_step_index = step, .output_names = {fetch}, .grpc_path = path};
  };
  EXPECT_THAT((std::array{run(of(2, 0, "a")), run(of(3, 1, "a")), run(of(2, 0, "b")), run(of(4, 2, "a")),
                          run(of(9, 1, "b")), run(of(10, 0, "c")), run(of(11, 1, "c", "/other")),
                          run(of(11, 1, "c"), "there")}),
              ElementsAre(0, 0, 1, 0, 1, 1, 2, 3));
}

TEST_F(ServerTest, ABreakpointThatWasClearedDuringTheRunIsStillAnswered) {
  server_.gates.set("a", GateState::kReadWrite);
  ASSERT_TRUE(stream_.receive(metadata_event({})));
  server_.gates.set("a", GateState::kDisabled);
  server_.gates.set("b", GateState::kReadWrite);
  EXPECT_EQ(stream_.receive(events_of("a", 1)[0]), "");
  EXPECT_FALSE(stream_.receive(events_of("b", 1)[0]));
  const std::vector<GateChange> last = decode_reply(stream_.finish().value_or(""));
  ASSERT_EQ(last.size(), 1);
  EXPECT_EQ(last[0].state, GateState::kReadOnly);
}

TEST(Gates, TheLastRuleHoldsForKeysThatComeLater) {
  Gates gates;
  gates.set("dense/*", GateState::kReadOnly);
  gates.set("*:1", GateState::kReadWrite);
  for (const char* key : {"dense/a:0:DebugNanCount", "dense/a:1:DebugNanCount", "dense:0:DebugIdentity"})
    gates.add_key(parse_watch_key(key));
  EXPECT_EQ(gates.state_of("dense/a:0:DebugNanCount"), GateState::kReadOnly);
  EXPECT_THAT(gates.orders()->breakpoints, ElementsAre("dense/a:1:DebugNanCount"));
  EXPECT_EQ(decode_reply(gates.orders()->first_reply).size(), 2);
  for (const char* key : {"", "a:b", "a:0:x:y", "a:0:"})
    EXPECT_THROW(gates.set(key, GateState::kReadOnly), Error) << key;
}

}  // namespace
}  // namespace whynan::tfdbg
