#pragma once

#include <map>

#include "whynan/debug_ops/grpc_messages.h"
#include "whynan/debug_ops/server/budget.h"

namespace whynan::tfdbg {

// Puts the graphs and tensors of one stream together again. Their chunks may come in any order.
class ChunkAssembler {
 public:
  static constexpr size_t kMaxOpen = 256;

  explicit ChunkAssembler(Budget& memory) : memory_(memory) {}
  ~ChunkAssembler() { memory_.give_back(held_); }
  ChunkAssembler(const ChunkAssembler&) = delete;
  ChunkAssembler& operator=(const ChunkAssembler&) = delete;

  // The GraphDef or TensorProto, if this chunk completes it. Throws Error.
  std::optional<std::string> add(const Chunk& chunk);
  // Counts other memory of the stream against the budget, until the stream ends. Throws Error.
  void hold(uint64_t size);
  [[nodiscard]] bool has_open() const { return !open_.empty(); }

 private:
  struct Open {
    int64_t count = 0;
    uint64_t held = 0;
    std::map<int64_t, std::string> chunks;
  };

  Budget& memory_;
  uint64_t held_ = 0;
  std::map<std::string, Open> open_;
};

}  // namespace whynan::tfdbg
