#include "whynan/debug_ops/server/stream.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "whynan/formats/tensorflow/graph_def.h"

namespace whynan::tfdbg {

Stream::Stream(Server& server, std::string host)
    : server_(server), host_(std::move(host)), chunks_(server.memory) {}

std::optional<std::string> Stream::receive(std::string_view event) try {
  const Chunk chunk = decode_chunk(event);
  if (chunk.kind == Chunk::kOther) return std::nullopt;
  if (chunk.kind == Chunk::kMetadata) {
    begin_run(decode_metadata(std::string(chunk.bytes), chunk.time));
    return orders_->first_reply;
  }
  std::optional<std::string> whole = chunks_.add(chunk);
  if (!whole) return std::nullopt;
  if (chunk.kind == Chunk::kTensor)
    return add_tensor(chunk, *whole) ? std::optional<std::string>("") : std::nullopt;
  add_graph(chunk, std::move(*whole));
  return "";
} catch (const std::exception& error) {
  server_.observer.on_notice(fmt::format("refused a stream from {}: {}", host_, error.what()));
  if (client_) client_->add_loss("the server refused the rest of a run");
  // The reason may quote the client's bytes, and a status has to be valid text.
  std::string reason = error.what();
  std::replace_if(
      reason.begin(), reason.end(), [](unsigned char byte) { return byte < ' ' || byte > '~'; }, '?');
  throw Error(reason);
}

void Stream::add_graph(const Chunk& last, std::string graph_def) {
  chunks_.hold(graph_def.size() + last.key.device.size() + sizeof(DumpedGraph));
  for (const tf::NodeOutline& node : tf::outline_of(graph_def)) {
    if (!node.op.starts_with("Debug") || node.tensor_name.empty()) continue;
    const tf::TensorName watched = tf::parse_tensor_name(node.tensor_name);
    server_.gates.add_key({.node = watched.node, .slot = watched.slot, .debug_op = node.op});
  }
  graphs_.push_back({last.key.device, last.time, std::move(graph_def)});
}

void Stream::join(const CoreMetadata& run) {
  if (!client_) client_ = server_.join(host_, run);
  if (!graphs_.empty()) client_->add_graphs(std::exchange(graphs_, {}));
}

void Stream::begin_run(const CoreMetadata& run) {
  join(run);
  // The sessions of one process share a stream if their runs overlap.
  if (orders_) client_->catch_up(true);
  client_->begin_run(run);
  orders_ = server_.gates.orders();
}

// Returns whether the client waits for a reply.
bool Stream::add_tensor(const Chunk& last, std::string_view proto) {
  tf::Tensor tensor;
  tf::decode(proto, tensor);
  if (size_of(tensor) > INT32_MAX) throw Error(fmt::format("{} has 2 GB or more", last.key.text()));
  join({});
  client_->add_tensor(last.key, tensor, last.time);
  server_.gates.add_key(last.key);
  if (!orders_) {
    // Debug nodes that are part of the graph send no metadata, and keep one stream for all runs.
    client_->catch_up(false);
    return false;
  }
  const std::string key = last.key.text();
  if (!orders_->breakpoints.contains(key)) return false;
  if (server_.gates.state_of(key) == GateState::kReadWrite) pause(key, tensor);
  return true;
}

void Stream::pause(const std::string& key, const tf::Tensor& tensor) {
  const Breakpoints::Pointer breakpoint = server_.breakpoints.add(client_->number(), key, tensor);
  breakpoint_ = breakpoint->number;
  if (cancelled_) cancel();  // which came too early to know the number
  server_.observer.on_notice(breakpoint->text());
  server_.breakpoints.wait_for_release(breakpoint->number);
  if (cancelled_) client_->add_loss("the client went away at a breakpoint");
}

void Stream::cancel() {
  cancelled_ = true;
  server_.breakpoints.release(breakpoint_.load());
}

std::optional<std::string> Stream::finish() {
  if (!client_) return std::nullopt;
  if (chunks_.has_open()) client_->add_loss("a stream ended in the middle of a tensor or a graph");
  client_->add_graphs(std::exchange(graphs_, {}));
  client_->catch_up(true);
  server_.leave(*client_);
  return orders_ && !orders_->last_reply.empty() ? std::optional(orders_->last_reply) : std::nullopt;
}

}  // namespace whynan::tfdbg
