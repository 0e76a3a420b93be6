#pragma once

#include <mutex>
#include <set>

#include "whynan/debug_ops/server/code.h"
#include "whynan/debug_ops/server/observer.h"
#include "whynan/formats/import/v1_import.h"

namespace whynan::tfdbg {

// One client's dump, which is written and followed as it comes. What cannot be written is recorded as lost,
// and the client's program goes on. Thread-safe.
class Client {
 public:
  Client(int64_t number, const std::filesystem::path& folder, Budget& disk, const Observer& observer);

  [[nodiscard]] int64_t number() const { return number_; }

  void add_code(const Code& code);
  void add_graphs(std::vector<DumpedGraph> graphs);
  void begin_run(const CoreMetadata& run);
  // Throws std::invalid_argument for a name that leads out of the folder.
  void add_tensor(const WatchKey& key, const tf::Tensor& tensor, int64_t time);
  // Looks for harm in the tensors so far.
  void catch_up(bool ends_run);
  // Each reason is recorded once, so it must not vary.
  void add_loss(const std::string& reason, std::string_view detail = "");

 private:
  bool store(uint64_t size, const std::function<void()>& write);

  int64_t number_;
  std::filesystem::path folder_;
  Budget& disk_;
  const Observer& observer_;

  std::recursive_mutex mutex_;
  CodeWriter code_;
  GrowingDump dump_;
  std::vector<DumpedTensor>
      unread_;  // a run's are read together, so that each tensor's best debug op is known
  std::set<std::string> folders_;
  std::set<std::string> losses_;
};

// What a tensor's values take when they are laid out in full.
uint64_t size_of(const tf::Tensor& tensor);

}  // namespace whynan::tfdbg
