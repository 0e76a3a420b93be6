#include <gtest/gtest.h>
#include <unistd.h>

#include <cmath>
#include <deque>
#include <thread>

#include "whynan/debug_ops/grpc_sink.h"
#include "whynan/debug_ops/ops.h"
#include "whynan/debug_ops/server/stream.h"

namespace whynan::tfdbg {
namespace {

Server* called_server = nullptr;

// A call with no network between its ends.
class DirectCall : public GrpcCall {
 public:
  void send(std::string_view event) override { keep(stream_.receive(event)); }
  void stop_sending() override { keep(stream_.finish()); }
  std::optional<std::string> receive() override {
    if (replies_.empty()) return std::nullopt;
    std::string reply = std::move(replies_.front());
    replies_.pop_front();
    return reply;
  }

 private:
  void keep(std::optional<std::string> reply) {
    if (reply) replies_.push_back(std::move(*reply));
  }

  Stream stream_{*called_server, "here"};
  std::deque<std::string> replies_;
};

TEST(ManyClients, LoseNoTensorWhileTheUserSetsGatesAndReleasesThem) {
  constexpr int kThreads = 6;
  constexpr int kRounds = 20;
  const std::filesystem::path folder = testing::TempDir() + "whynan-clients-" + std::to_string(getpid());
  Server server(folder, {[](const std::string&) {}, [](Trace&) {}});
  called_server = &server;
  set_grpc_transport(
      [](const std::string&) -> std::unique_ptr<GrpcCall> { return std::make_unique<DirectCall>(); });

  // Two threads share each sink, and all sinks are one client, so both ends are contended.
  std::vector<std::shared_ptr<GrpcSink>> sinks(kThreads / 2);
  for (auto& sink : sinks) sink = std::make_shared<GrpcSink>("grpc://direct:1");
  std::atomic<int> running = kThreads;
  std::vector<std::thread> threads;
  for (int index = 0; index < kThreads; ++index) {
    threads.emplace_back([&, index] {
      const float value = NAN;
      const Watch watch{.tensor_name = "x" + std::to_string(index), .sinks = {sinks[index / 2]}};
      for (int round = 0; round < kRounds; ++round) {
        server.add_source_files("here", "");
        (void)sinks[0]->is_open("x0:0:DebugIdentity");
        identity(tf::Tensor::borrow({&value, DType::kFloat32}), watch);
      }
      --running;
    });
  }
  for (int turn = 0; running > 0; ++turn) {
    server.gates.set("x*", turn % 2 == 0 ? GateState::kReadWrite : GateState::kReadOnly);
    for (const auto& breakpoint : server.breakpoints.waiting(std::chrono::milliseconds(1)))
      server.breakpoints.release(breakpoint->number);
  }
  for (std::thread& thread : threads) thread.join();

  set_grpc_transport(nullptr);
  EXPECT_EQ(read_v1_dump(folder).tensors.size(), kThreads * kRounds);
  std::filesystem::remove_all(folder);
}

}  // namespace
}  // namespace whynan::tfdbg
