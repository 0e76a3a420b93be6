#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "whynan/replay/value_call.h"

namespace whynan::xla {

// Keeps, of each call on the CPU that takes a gradient or applies an update, what Python needs to report it.
class Steps {
 public:
  struct Call {
    int64_t program = 0;
    std::vector<double> losses;
    std::vector<uint64_t> hashes;
    std::vector<std::string> inputs;  // only if a sample may be wanted
  };

  // `losses` and `hashed` are places among the values that the program's check is given.
  void define(int64_t number, std::vector<size_t> losses, std::vector<size_t> hashed, size_t inputs);
  // A program that was never told either way is never copied.
  void set_wanted(int64_t number, bool is_wanted);
  void keep(int64_t number, std::span<const Value> values);
  std::vector<Call> take();
  [[nodiscard]] bool has_any() const { return has_any_; }
  void clear();

  std::mutex mutex;  // public for a fork

 private:
  struct Plan {
    std::vector<size_t> losses;
    std::vector<size_t> hashed;
    size_t inputs = 0;
    bool may_copy = false;
    bool is_wanted = false;
    std::deque<double> latest;  // the sums of the losses
  };

  std::map<int64_t, Plan> plans_;
  std::vector<Call> kept_;
  std::atomic<bool> has_any_ = false;
};

}  // namespace whynan::xla
