#include "whynan/shadow/budget.h"

#include <malloc.h>

#include <algorithm>
#include <fstream>
#include <string>
#include <utility>

#include "whynan/base/thresholds.h"

namespace whynan::shadow {
namespace {

// A sample ends this many passes after its work is spent. It may have begun in the middle of one, so a single
// pass could leave it with none that is whole.
constexpr int kLastPasses = 2;
// With no limit, a history is still cut some time, or a long run would keep every batch.
constexpr int64_t kLongestHistoryBytes = int64_t{256} << 20;

// The number after `key` in a file, or the first with no key.
int64_t number_in(const char* path, std::string_view key, int64_t otherwise) {
  std::ifstream file(path);
  for (std::string word; !key.empty() && file >> word && word != key;) {
  }
  int64_t number = 0;
  return file >> number ? number : otherwise;
}

int64_t free_bytes() {
  constexpr int64_t kKibibyte = 1024;
  const int64_t on_machine = number_in("/proc/meminfo", "MemAvailable:", 0) * kKibibyte;
  const int64_t in_container = number_in("/sys/fs/cgroup/memory.max", "", INT64_MAX) -
                               number_in("/sys/fs/cgroup/memory.stat", "anon", 0);
  return std::min(on_machine, in_container);
}

int64_t resident_bytes() { return number_in("/proc/self/status", "VmRSS:", 0) * 1024; }

// The rest of a limit is for what cannot be counted: gaps in the heap, and the kernels' scratch memory.
int64_t planned(int64_t limit) { return limit / 4 * 3; }

}  // namespace

Budget::Budget(bool is_unlimited)
    : is_unlimited_(is_unlimited),
      bytes_(planned(threshold::kShadowBytes)),
      allowed_work_(threshold::kFirstShadowWork) {
  if (is_unlimited) look_at_memory(0);
}

int64_t Budget::history_bytes() const {
  const int64_t most = bytes_ / 4 * 3;
  return is_unlimited_ ? std::min(most, kLongestHistoryBytes) : most;
}

void Budget::look_at_memory(int64_t own_bytes) {
  const auto share = static_cast<double>(resident_bytes() - own_bytes) * threshold::kShadowShareOfMemory;
  bytes_ = planned(std::max(threshold::kShadowBytes, static_cast<int64_t>(share)));
  if (is_unlimited_) bytes_ = std::max(bytes_, (free_bytes() + own_bytes) / 2);
}

void Budget::note_allocation(int64_t bytes) {
  if (is_unlimited_) return;
  // The program then has to fault those pages in again.
  constexpr int64_t kBytesPerWork = 8192;
  work_ += bytes / kBytesPerWork;
  allocated_ += bytes;
  if (allocated_ < history_bytes() / 2) return;
  allocated_ = 0;
  malloc_trim(0);
}

void Budget::note_op() {
  ++ops_;
  ++work_;
}

void Budget::note_pass() { passes_since_spent_ += work_ > allowed_work_ ? 1 : 0; }

bool Budget::is_sample_over() const {
  // A program may end no pass at all.
  return !is_unlimited_ && (passes_since_spent_ >= kLastPasses || ops_ > threshold::kFirstShadowWork);
}

int64_t Budget::end_sample() {
  allowed_work_ = threshold::kLaterShadowWork;
  work_ = passes_since_spent_ = 0;
  return std::max<int64_t>(std::exchange(ops_, 0), 1) * threshold::kOpsPerShadowedOp;
}

}  // namespace whynan::shadow
