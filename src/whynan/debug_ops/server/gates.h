#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "whynan/debug_ops/grpc_messages.h"

namespace whynan::tfdbg {

// What one run is told. Nothing says which process a run is of, so each is told everything.
struct GateOrders {
  std::string first_reply;  // to its metadata; TensorFlow ignores the changes in a breakpoint's reply
  std::string last_reply;   // clears the breakpoints, at which a client would hang under the next server
  std::set<std::string> breakpoints;
};

// The state that the user wants for each debug op. Thread-safe.
class Gates {
 public:
  // `pattern` is node[:slot[:DebugOp]], with a shell's wildcards; a missing part matches anything. It also
  // holds for keys that show up later. Throws Error.
  void set(std::string pattern, GateState state);
  void add_key(const WatchKey& key);

  [[nodiscard]] GateState state_of(const std::string& key) const;
  [[nodiscard]] std::map<std::string, GateState> states() const;
  std::shared_ptr<const GateOrders> orders();

 private:
  struct Gate {
    WatchKey key;
    GateState state = GateState::kDisabled;
    bool was_enabled = false;
  };
  void apply(const std::string& pattern, GateState state, Gate& gate);

  mutable std::mutex mutex_;
  std::vector<std::pair<std::string, GateState>> rules_;  // the last that matches holds
  std::map<std::string, Gate> gates_;
  std::shared_ptr<const GateOrders> orders_;  // null once stale
};

}  // namespace whynan::tfdbg
