#pragma once

#include <list>

#include "whynan/debug_ops/server/breakpoints.h"
#include "whynan/debug_ops/server/client.h"
#include "whynan/debug_ops/server/gates.h"

// TensorFlow's EventListener service, without its transport. A `host` is the address of the caller.
namespace whynan::tfdbg {

struct ServerLimits {
  uint64_t disk = uint64_t{10} << 30U;
  uint64_t open_chunks = uint64_t{2} << 30U;
};

// What the calls share. Thread-safe. SendEvents is in stream.h.
class Server {
 public:
  // Throws Error if `folder` holds a dump or a trace, or cannot be made.
  Server(std::filesystem::path folder, Observer observer, ServerLimits limits = {});

  // These throw Error for a message that does not parse.
  void add_traceback(const std::string& host, std::string_view message);
  void add_source_files(const std::string& host, std::string_view message);
  // Call it after the last call has ended.
  void store_unclaimed_code();

  // The client that a run is of, which is busy until `leave`. Throws Error if there is no room for a new one.
  std::shared_ptr<Client> join(const std::string& host, const CoreMetadata& run);
  void leave(const Client& client);

  const Observer observer;
  Gates gates;
  Breakpoints breakpoints;
  Budget memory;

 private:
  struct Known {
    std::shared_ptr<Client> client;
    std::string origin;  // the host, the URL's path and the client's id
    int streams = 0;
    int64_t last_run = 0;
    // TensorFlow counts the runs of each set of feeds, fetches and watches. These are the counts to come.
    std::multiset<std::pair<size_t, int64_t>> expected;
  };
  std::list<Known>::iterator find_sender(const std::string& origin, const CoreMetadata& run);
  void write_unclaimed_code();

  std::filesystem::path folder_;
  Budget disk_;
  std::mutex mutex_;
  std::list<Known> known_;  // the latest to run first
  int64_t clients_ = 0;
  CodeInbox inbox_;
  CodeWriter unclaimed_;
};

}  // namespace whynan::tfdbg
