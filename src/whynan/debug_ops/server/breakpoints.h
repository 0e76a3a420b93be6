#pragma once

#include <chrono>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "whynan/formats/tensorflow/tensor.h"

namespace whynan::tfdbg {

// A client that waits for the user.
struct Breakpoint {
  int64_t number = 0;
  int64_t client = 0;
  std::string key;
  tf::Tensor tensor;  // owns its values

  // One line, with the tensor's health.
  [[nodiscard]] std::string text() const;
};

// Thread-safe.
class Breakpoints {
 public:
  using Pointer = std::shared_ptr<const Breakpoint>;

  Pointer add(int64_t client, std::string key, const tf::Tensor& tensor);
  void wait_for_release(int64_t number);

  // Those that wait, the oldest first, as soon as there is one or `timeout` has passed.
  std::vector<Pointer> waiting(std::chrono::duration<double> timeout = {});
  // Releases all if there is no number. Returns how many waited.
  size_t release(std::optional<int64_t> number);
  // Releases all, and all that are still to come.
  void close();

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<int64_t, Pointer> waiting_;
  int64_t last_number_ = 0;
  bool closed_ = false;
};

}  // namespace whynan::tfdbg
