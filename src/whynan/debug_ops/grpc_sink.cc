#include "whynan/debug_ops/grpc_sink.h"

#include <fmt/core.h>
#include <unistd.h>

#include <atomic>
#include <charconv>
#include <random>
#include <utility>

namespace whynan::tfdbg {
namespace {

std::atomic<GrpcTransport> current_transport = nullptr;

bool is_host_and_port(std::string_view address) {
  const size_t colon = address.rfind(':');
  if (colon == 0 || colon == std::string_view::npos) return false;
  uint16_t port = 0;
  const char* end = address.data() + address.size();
  return std::from_chars(address.data() + colon + 1, end, port).ptr == end && port != 0;
}

std::string process_id() {
  static const unsigned nonce = std::random_device()();  // containers reuse their pids
  return fmt::format("{}-{:08x}", getpid(), nonce);
}

}  // namespace

void set_grpc_transport(GrpcTransport transport) { current_transport = transport; }

std::shared_ptr<GrpcSink> GrpcSink::shared(std::string_view url) {
  static std::mutex mutex;
  // Never destroyed: an open call may belong to an interpreter that is gone by then.
  static auto& sinks = *new std::map<std::string, std::shared_ptr<GrpcSink>, std::less<>>;
  const std::scoped_lock lock(mutex);
  const auto known = sinks.find(url);
  return known != sinks.end() ? known->second
                              : sinks.emplace(url, std::make_shared<GrpcSink>(url)).first->second;
}

GrpcSink::GrpcSink(std::string_view url) : url_(url) {
  const std::string_view rest = url.starts_with(kGrpcScheme) ? url.substr(kGrpcScheme.size()) : "";
  address_ = rest.substr(0, rest.find('/'));
  path_ = rest.substr(address_.size());
  if (!is_host_and_port(address_))
    throw std::invalid_argument(fmt::format("the debug URL \"{}\" is not of the form grpc://HOST:PORT", url));
}

void GrpcSink::begin_run(CoreMetadata run, std::span<const DumpedGraph> graphs) {
  const std::scoped_lock lock(call_mutex_);
  if (in_run_) throw Error(fmt::format("{}: a run is open already", url_));
  drop_call_on_failure([&] { open_call(std::move(run), graphs); });
  in_run_ = true;
}

void GrpcSink::end_run() {
  const std::scoped_lock lock(call_mutex_);
  in_run_ = false;
  if (call_) drop_call_on_failure([&] { close_call(); });
}

bool GrpcSink::is_open(std::string_view watch_key) const {
  return state_of(watch_key) != GateState::kDisabled;
}

void GrpcSink::publish(const WatchKey& key, const tf::Tensor& tensor, int64_t time) {
  const std::scoped_lock lock(call_mutex_);
  drop_call_on_failure([&] {
    const bool is_alone = !call_;
    if (is_alone) open_call({.time = time}, {});
    send_in_chunks(key, tensor, time, [&](std::string_view event) { call_->send(event); });
    if (state_of(key.text()) == GateState::kReadWrite) await_reply();
    if (is_alone) close_call();
  });
}

GateState GrpcSink::state_of(std::string_view watch_key) const {
  const std::scoped_lock lock(gates_mutex_);
  const auto gate = gates_.find(watch_key);
  return gate == gates_.end() ? GateState::kDisabled : gate->second;
}

void GrpcSink::open_call(CoreMetadata run, std::span<const DumpedGraph> graphs) {
  const GrpcTransport transport = current_transport;
  if (transport == nullptr)
    throw Error(fmt::format("{}: only the Python package can publish over gRPC", url_));
  call_ = transport(address_);
  for (const DumpedGraph& graph : graphs) {
    send_in_chunks(graph, [&](std::string_view event) { call_->send(event); });
    await_reply();
  }
  run.session_run_index = run.executor_step_index = runs_++;
  run.grpc_path = path_;
  run.client_id = process_id();
  call_->send(metadata_event(run));
  await_reply();
}

void GrpcSink::close_call() {
  call_->stop_sending();
  while (take_reply()) {
  }
  call_.reset();
}

void GrpcSink::drop_call_on_failure(const std::function<void()>& work) try {
  work();
} catch (const std::invalid_argument&) {
  if (!in_run_) call_.reset();  // nothing of the tensor was sent, so a run can go on
  throw;
} catch (...) {
  call_.reset();
  // The next server at this address would not know that we wait.
  const std::scoped_lock lock(gates_mutex_);
  for (auto& [key, state] : gates_) state = std::min(state, GateState::kReadOnly);
  throw;
}

bool GrpcSink::take_reply() {
  const std::optional<std::string> reply = call_->receive();
  if (!reply) return false;
  const std::scoped_lock lock(gates_mutex_);
  for (const auto& [key, state] : decode_reply(*reply)) {
    if (state >= GateState::kDisabled && state <= GateState::kReadWrite) gates_[key.text()] = state;
  }
  return true;
}

void GrpcSink::await_reply() {
  if (!take_reply()) throw WriteError(fmt::format("{}: the server ended the call without a reply", url_));
}

}  // namespace whynan::tfdbg
