// The baseline of bench/health.py: reads memory with the widest vectors and does nothing else.

// It is built for one processor. Highway 1.0.3 cannot also dispatch when that one has the newer AVX-512.
#define HWY_COMPILE_ONLY_STATIC
#include <hwy/highway.h>

#include <array>
#include <atomic>
#include <cstdint>

#include "whynan/health/cpu/thread_pool.h"

namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr int64_t kCacheLine = 64;

// Takes kLines cache lines from each of kStreams places in turn.
template <int kStreams, int kLines, int kPrefetchBytes>
uint64_t read(const uint64_t* words, int64_t count) {
  constexpr int64_t kStep = kLines * kCacheLine / sizeof(uint64_t);
  const hn::ScalableTag<uint64_t> tag;
  const auto lanes = static_cast<int64_t>(hn::Lanes(tag));
  const int64_t length = count / kStreams;
  auto seen = hn::Zero(tag);
  for (int64_t at = 0; at + kStep <= length; at += kStep) {
    for (int stream = 0; stream < kStreams; ++stream) {
      const uint64_t* from = words + stream * length + at;
      for (int64_t line = 0; kPrefetchBytes > 0 && line < kLines; ++line) {
        __builtin_prefetch(reinterpret_cast<const char*>(from) + kPrefetchBytes + line * kCacheLine, 0, 2);
      }
      for (int64_t i = 0; i < kStep; i += lanes) seen = hn::Or(seen, hn::LoadU(tag, from + i));
    }
  }
  return hn::GetLane(hn::SumOfLanes(tag, seen));
}

// Which is fastest depends on the processor, so the benchmark tries them all.
constexpr std::array kMethods = {read<1, 4, 0>, read<1, 4, 4096>, read<2, 4, 0>, read<4, 1, 2048>};

struct Job {
  const uint64_t* words;
  int64_t words_per_thread;
  int method;
  std::atomic<uint64_t> seen;
};

}  // namespace

extern "C" [[gnu::visibility("default")]] int plain_read_methods() { return kMethods.size(); }

// `bytes` is a multiple of 1,024 for each thread.
extern "C" [[gnu::visibility("default")]] uint64_t plain_read(const uint64_t* words, int64_t bytes,
                                                              int threads, int method) {
  Job job{words, bytes / threads / static_cast<int64_t>(sizeof(uint64_t)), method, 0};
  const auto task = [](void* context, int index) {
    Job& job = *static_cast<Job*>(context);
    job.seen |= kMethods[job.method](job.words + index * job.words_per_thread, job.words_per_thread);
  };
  whynan::cpu::parallel_for(threads, task, &job);
  return job.seen;
}
