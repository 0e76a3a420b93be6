#include "whynan/debug_ops/server/server.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "whynan/base/file.h"
#include "whynan/trace/run_folder.h"

namespace whynan::tfdbg {
namespace {

constexpr size_t kMaxClientsKept = 256;
constexpr uint64_t kRoomForClient = 8192;  // its folder, and the list of its losses

size_t signature_of(const CoreMetadata& run) {
  return std::hash<std::string>()(fmt::format("{};{};{}", fmt::join(run.input_names, ","),
                                              fmt::join(run.output_names, ","),
                                              fmt::join(run.target_nodes, ",")));
}

}  // namespace

Server::Server(std::filesystem::path folder, Observer observer, ServerLimits limits)
    : observer(std::move(observer)),
      memory(limits.open_chunks),
      folder_(std::move(folder)),
      disk_(limits.disk),
      unclaimed_(folder_ / "unclaimed-code", disk_) {
  if (is_v1_dump(folder_) || holds_trace(folder_))
    throw Error(fmt::format("{}: already holds a dump or a trace; choose another folder", folder_.string()));
  make_private_folder(folder_);
}

void Server::add_traceback(const std::string& host, std::string_view message) {
  const std::scoped_lock lock(mutex_);
  if (inbox_.is_full()) write_unclaimed_code();
  inbox_.add_traceback(host, message);
}

void Server::add_source_files(const std::string& host, std::string_view message) {
  const std::scoped_lock lock(mutex_);
  if (inbox_.is_full()) write_unclaimed_code();
  inbox_.add_sources(host, message);
}

void Server::store_unclaimed_code() {
  const std::scoped_lock lock(mutex_);
  write_unclaimed_code();
}

void Server::write_unclaimed_code() try {
  for (const Code& code : inbox_.take_unclaimed()) unclaimed_.write(code);
} catch (const WriteError& error) {
  observer.on_notice(fmt::format("stacks or source files were dropped: {}", error.what()));
}

// TensorFlow sends no id, and connects anew for each run. But a process has one run open at a time, and its
// two counters only rise.
std::list<Server::Known>::iterator Server::find_sender(const std::string& origin, const CoreMetadata& run) {
  const std::pair step(signature_of(run), run.executor_step_index);
  return std::find_if(known_.begin(), known_.end(), [&](const Known& known) {
    if (known.origin != origin) return false;
    if (!run.client_id.empty()) return true;
    return known.streams == 0 && known.last_run < run.session_run_index &&
           (run.executor_step_index == 0 || known.expected.contains(step));
  });
}

std::shared_ptr<Client> Server::join(const std::string& host, const CoreMetadata& run) {
  const std::string origin = fmt::format("{} {} {}", host, run.client_id, run.grpc_path);
  std::unique_lock lock(mutex_);
  auto sender = find_sender(origin, run);
  const bool is_new = sender == known_.end();
  if (is_new) {
    if (!disk_.take(kRoomForClient))
      throw Error(fmt::format("the server has reached its limit of {} bytes on disk", disk_.limit()));
    if (known_.size() == kMaxClientsKept) known_.pop_back();
    const int64_t number = clients_++;
    sender = known_.insert(
        known_.end(),
        {std::make_shared<Client>(number, client_folder(folder_, number), disk_, observer), origin});
  }
  known_.splice(known_.begin(), known_, sender);
  ++sender->streams;
  sender->last_run = run.session_run_index;
  if (run.client_id.empty() && run.executor_step_index < INT64_MAX) {
    sender->expected.extract({signature_of(run), run.executor_step_index});
    sender->expected.emplace(signature_of(run), run.executor_step_index + 1);
  }
  std::shared_ptr<Client> client = sender->client;
  // Only TensorFlow sends code, and only a first run has graphs for it.
  const bool wants_code = run.client_id.empty() && run.executor_step_index == 0;
  const std::optional<Code> code = wants_code ? inbox_.claim(host, run) : std::nullopt;
  lock.unlock();

  if (is_new) {
    observer.on_notice(fmt::format("client {} is {}{:.80}; its dump is {}", client->number(), host,
                                   run.grpc_path, client_folder(folder_, client->number()).string()));
  }
  if (code) client->add_code(*code);
  return client;
}

void Server::leave(const Client& client) {
  const std::scoped_lock lock(mutex_);
  for (Known& known : known_) {
    if (known.client.get() == &client) --known.streams;
  }
}

}  // namespace whynan::tfdbg
