#pragma once

#include <chrono>
#include <cstdint>
#include <functional>

namespace whynan::cli {

// One line of stderr, which is wiped in the end.
class ProgressBar {
 public:
  ProgressBar() = default;
  ~ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  // For ScanSettings::progress. It is empty unless stderr is a terminal.
  std::function<void(int64_t, int64_t)> handler();

 private:
  void show(int64_t done_bytes, int64_t all_bytes);

  std::chrono::steady_clock::time_point next_;
  bool is_shown_ = false;
};

}  // namespace whynan::cli
