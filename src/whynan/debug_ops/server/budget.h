#pragma once

#include <atomic>
#include <cstdint>

namespace whynan::tfdbg {

// Bytes of memory or disk that all of a server's clients share.
class Budget {
 public:
  explicit Budget(uint64_t limit) : limit_(limit) {}

  [[nodiscard]] uint64_t limit() const { return limit_; }
  // Takes nothing if that much is not left.
  [[nodiscard]] bool take(uint64_t size) {
    uint64_t used = used_;
    while (size <= limit_ - used) {
      if (used_.compare_exchange_weak(used, used + size)) return true;
    }
    return false;
  }
  void give_back(uint64_t size) { used_ -= size; }

 private:
  uint64_t limit_;
  std::atomic<uint64_t> used_ = 0;
};

}  // namespace whynan::tfdbg
