#pragma once

#include "whynan/debug_ops/server/chunks.h"
#include "whynan/debug_ops/server/server.h"

namespace whynan::tfdbg {

// One call of SendEvents. The client reads one reply after each graph, after its metadata and at a
// breakpoint, and at no other time: a missing reply hangs it, and a surplus one answers its next wait.
class Stream {
 public:
  Stream(Server& server, std::string host);

  // The reply that is due, if any. Blocks at a breakpoint. Throws Error for nonsense, which ends the call.
  std::optional<std::string> receive(std::string_view event);
  // Call it once, however the call ends. Returns the last reply, if one is needed.
  std::optional<std::string> finish();
  // The client is gone. Any thread may call it.
  void cancel();

 private:
  void add_graph(const Chunk& last, std::string graph_def);
  void begin_run(const CoreMetadata& run);
  bool add_tensor(const Chunk& last, std::string_view proto);
  void join(const CoreMetadata& run);
  void pause(const std::string& key, const tf::Tensor& tensor);

  Server& server_;
  std::string host_;
  ChunkAssembler chunks_;
  std::vector<DumpedGraph> graphs_;  // they come before the metadata, which says whose they are
  std::shared_ptr<Client> client_;
  std::shared_ptr<const GateOrders> orders_;  // null until there is metadata
  std::atomic<int64_t> breakpoint_ = 0;
  std::atomic<bool> cancelled_ = false;
};

}  // namespace whynan::tfdbg
