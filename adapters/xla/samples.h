#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "whynan/replay/value_call.h"

namespace whynan::xla {

// Which calls the shadow follows. Python says so for each program, and the other calls never reach it.
class Samples {
 public:
  // A program's number, and copies of a call's inputs and outputs.
  using Sample = std::pair<int64_t, std::vector<std::string>>;

  // `work` is what one call counts towards the end of a rest.
  void set_sampled(int64_t number, bool is_sampled, int64_t work);
  void rest(int64_t work);
  // To be asked once for each call.
  bool is_sampled(int64_t number);
  void keep(int64_t number, std::span<const Value> ends);
  std::vector<Sample> take();
  [[nodiscard]] bool has_any() const { return has_any_; }
  void clear();

  std::mutex mutex;  // public for a fork

 private:
  struct Choice {
    bool is_sampled = false;
    int64_t work = 0;
  };

  std::vector<Choice> choices_;  // by number
  std::vector<Sample> kept_;
  int64_t rest_ = 0;
  std::atomic<bool> has_any_ = false;
};

}  // namespace whynan::xla
