#pragma once

#include <chrono>
#include <map>
#include <mutex>
#include <optional>

#include "whynan/lineage/origin.h"

namespace whynan {

// What the replays of one compiled program have shown, so that a call like an earlier one may go without.
class ReplayCache {
 public:
  using Signature = std::vector<int64_t>;
  using Origins = std::array<OriginPtr, 3>;  // for each class

  struct Outcome {
    std::vector<Origins> origins;  // of each output
    bool is_plain = false;         // nothing but masks, which a further replay would only find again
  };

  // Empty if the call is to be replayed. One that looks new always is. One that looks like earlier ones is
  // while time allows, unless it is plain, and now and then after that.
  std::optional<Outcome> stand_in_for(const Signature& looks);
  // After the replay.
  void remember(const Signature& looks, Outcome outcome);

  static void count_as_unwatched();

 private:
  struct Entry {
    Outcome outcome;
    uint64_t calls = 0;
  };

  std::mutex mutex_;
  std::map<Signature, Entry> seen_;
  std::chrono::steady_clock::time_point start_;
};

}  // namespace whynan
