#include "whynan/debug_ops/server/client.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace whynan::tfdbg {
namespace {

constexpr uint64_t kBlock = 4096;  // the least that a file or a folder takes
constexpr size_t kMaxUnread = 100'000;

}  // namespace

uint64_t size_of(const tf::Tensor& tensor) {
  uint64_t size =
      tensor.has_numbers() ? element_count(tensor.shape) * info(tf::dtype_of(tensor.type)).size : 0;
  for (const std::string& text : tensor.strings) size += text.size() + 2;
  return size;
}

Client::Client(int64_t number, const std::filesystem::path& folder, Budget& disk, const Observer& observer)
    : number_(number),
      folder_(folder),
      disk_(disk),
      observer_(observer),
      code_(folder / kCodeFolder, disk),
      dump_(folder, number) {}

void Client::add_loss(const std::string& reason, std::string_view detail) {
  const std::scoped_lock lock(mutex_);
  if (!losses_.insert(reason).second) return;
  observer_.on_notice(fmt::format("client {}: {}{}{}", number_, reason, detail.empty() ? "" : ": ", detail));
  try {
    dump_loss(folder_, reason);
  } catch (const WriteError& error) {
    observer_.on_notice(error.what());
  }
}

bool Client::store(uint64_t size, const std::function<void()>& write) {
  const uint64_t blocks = (size / kBlock + 1) * kBlock;
  if (!disk_.take(blocks)) {
    add_loss(fmt::format("data was dropped at the server's limit of {} bytes on disk", disk_.limit()));
    return false;
  }
  try {
    write();
    return true;
  } catch (const WriteError& error) {
    add_loss("data was dropped, since the server could not write it", error.what());
    return false;
  }
}

void Client::add_code(const Code& code) {
  const std::scoped_lock lock(mutex_);
  try {
    code_.write(code);
    dump_.read_code();
  } catch (const WriteError& error) {
    observer_.on_notice(fmt::format("client {}: its stacks were dropped: {}", number_, error.what()));
  }
}

void Client::add_graphs(std::vector<DumpedGraph> graphs) {
  const std::scoped_lock lock(mutex_);
  for (DumpedGraph& graph : graphs) {
    store(graph.graph_def.size() + kBlock,
          [&] { graph.file = dump_graph(folder_, graph.device, graph.graph_def, graph.time); });
  }
  std::erase_if(graphs, [](const DumpedGraph& graph) { return graph.file.empty(); });
  dump_.add_graphs(graphs);
}

void Client::begin_run(const CoreMetadata& run) {
  const std::scoped_lock lock(mutex_);
  store(metadata_event(run).size(), [&] { dump_core_metadata(folder_, run); });
  dump_.begin_run(run);
}

void Client::add_tensor(const WatchKey& key, const tf::Tensor& tensor, int64_t time) {
  const std::scoped_lock lock(mutex_);
  // Each slash of a node's name is a folder, and so is its device.
  const std::string scope = key.device + "," + key.node.substr(0, key.node.rfind('/') + 1);
  const uint64_t new_folders =
      folders_.contains(scope) ? 0 : 1 + std::count(key.node.begin(), key.node.end(), '/');
  store(size_of(tensor) + 2 * key.node.size() + key.device.size() + new_folders * kBlock, [&] {
    unread_.push_back({key, time, dump_tensor(folder_, key, tensor, time)});
    folders_.insert(scope);
  });
  if (unread_.size() >= kMaxUnread) catch_up(false);
}

void Client::catch_up(bool ends_run) {
  const std::scoped_lock lock(mutex_);
  // A reader of the dump goes by their times too.
  std::stable_sort(unread_.begin(), unread_.end(),
                   [](const auto& a, const auto& b) { return a.time < b.time; });
  dump_.add_tensors(std::exchange(unread_, {}));
  if (ends_run) dump_.end_run();
  if (std::optional<Trace> trace = dump_.trace_if_new_harm()) observer_.on_harm(*trace);
}

}  // namespace whynan::tfdbg
