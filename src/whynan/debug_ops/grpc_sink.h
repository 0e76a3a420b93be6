#pragma once

#include <map>
#include <mutex>

#include "whynan/debug_ops/grpc_messages.h"
#include "whynan/debug_ops/sinks.h"

namespace whynan::tfdbg {

inline constexpr std::string_view kGrpcScheme = "grpc://";

// One call of SendEvents, on raw bytes. Its functions throw if the call fails; destroying it cancels the
// call.
class GrpcCall {
 public:
  virtual ~GrpcCall() = default;
  virtual void send(std::string_view event) = 0;
  virtual void stop_sending() = 0;
  // Waits for a reply. Nothing means that the server has ended the call.
  virtual std::optional<std::string> receive() = 0;
};

// We link no gRPC library, which would clash with TensorFlow's own, so the host brings one.
using GrpcTransport = std::unique_ptr<GrpcCall> (*)(const std::string& address);
void set_grpc_transport(GrpcTransport transport);

class GrpcSink final : public DebugSink {
 public:
  // The one sink of this process for `url`, since gates last from run to run.
  static std::shared_ptr<GrpcSink> shared(std::string_view url);
  // Throws std::invalid_argument unless `url` is grpc://HOST:PORT[/PATH].
  explicit GrpcSink(std::string_view url);

  // A run is one call. The server sets the gates as it begins.
  void begin_run(CoreMetadata run, std::span<const DumpedGraph> graphs);
  // Waits until the server has everything.
  void end_run();

  [[nodiscard]] bool is_open(std::string_view watch_key) const override;
  // Outside a run, the tensor is a run of its own.
  void publish(const WatchKey& key, const tf::Tensor& tensor, int64_t time) override;

 private:
  [[nodiscard]] GateState state_of(std::string_view watch_key) const;
  void open_call(CoreMetadata run, std::span<const DumpedGraph> graphs);
  void close_call();
  void drop_call_on_failure(const std::function<void()>& work);
  bool take_reply();
  void await_reply();

  std::string url_;
  std::string address_;
  std::string path_;

  std::mutex call_mutex_;
  std::unique_ptr<GrpcCall> call_;
  bool in_run_ = false;
  int64_t runs_ = 0;

  // Apart from the call's, so that a disabled op never waits for another thread's breakpoint.
  mutable std::mutex gates_mutex_;
  std::map<std::string, GateState, std::less<>> gates_;
};

}  // namespace whynan::tfdbg
