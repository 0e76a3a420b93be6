#include "whynan/cli/progress_bar.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>

namespace whynan::cli {

ProgressBar::~ProgressBar() {
  constexpr int kLineWidth = 64;
  if (is_shown_) std::fprintf(stderr, "\r%*s\r", kLineWidth, "");
}

std::function<void(int64_t, int64_t)> ProgressBar::handler() {
  if (isatty(STDERR_FILENO) == 0) return {};
  return [this](int64_t done_bytes, int64_t all_bytes) { show(done_bytes, all_bytes); };
}

void ProgressBar::show(int64_t done_bytes, int64_t all_bytes) {
  constexpr int kBarWidth = 30;
  const auto now = std::chrono::steady_clock::now();
  if (now < next_) return;
  next_ = now + std::chrono::milliseconds(100);
  is_shown_ = true;
  const double share = static_cast<double>(done_bytes) / static_cast<double>(std::max<int64_t>(all_bytes, 1));
  const std::string bar(static_cast<size_t>(share * kBarWidth), '#');
  fmt::print(stderr, "\rscanning [{:<{}}] {:3.0f}% of {:.0f} MB", bar, kBarWidth, 100 * share,
             static_cast<double>(all_bytes) / 1e6);
}

}  // namespace whynan::cli
