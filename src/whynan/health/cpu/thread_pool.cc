#include "whynan/health/cpu/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <csignal>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

namespace whynan::cpu {
namespace {

// Memory bandwidth runs out before this many threads do.
constexpr int kMaxWorkers = 15;

class Pool {
 public:
  // Returns false, having done nothing, while the pool is taken.
  bool try_run(int count, void (*task)(void*, int), void* context) {
    std::unique_lock lock(mutex_);
    if (task_ != nullptr) return false;
    const int helpers = std::min(count - 1, kMaxWorkers);
    start_workers(helpers);
    task_ = task;
    context_ = context;
    count_ = unfinished_ = count;
    next_ = 0;
    for (int i = 0; i < helpers; ++i) work_arrived_.notify_one();
    run_tasks(lock);
    work_finished_.wait(lock, [this] { return unfinished_ == 0; });
    task_ = nullptr;
    return true;
  }

 private:
  void start_workers(int wanted) {
    if (workers_ >= wanted) return;
    // Threads inherit the mask, and the host's signals belong to the host's threads. Faults stay deliverable.
    sigset_t blocked;
    sigset_t previous;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_BLOCK, &blocked, &previous);
    try {
      for (; workers_ < wanted; ++workers_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      // At the limit on threads, those that exist do the work.
    }
    pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      work_arrived_.wait(lock, [this] { return next_ < count_; });
      run_tasks(lock);
    }
  }

  void run_tasks(std::unique_lock<std::mutex>& lock) {
    while (next_ < count_) {
      const int index = next_++;
      lock.unlock();
      task_(context_, index);
      lock.lock();
      if (--unfinished_ == 0) work_finished_.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable work_arrived_;
  std::condition_variable work_finished_;
  void (*task_)(void*, int) = nullptr;
  void* context_ = nullptr;
  int count_ = 0;
  int next_ = 0;
  int unfinished_ = 0;
  int workers_ = 0;
};

// Never destroyed, since its threads may outlive main. A forked child has none of them, and perhaps a locked
// mutex, so it abandons the pool.
std::atomic<Pool*> current_pool = nullptr;
const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; });

Pool& pool() {
  Pool* existing = current_pool;
  if (existing != nullptr) return *existing;
  auto fresh = std::make_unique<Pool>();
  return current_pool.compare_exchange_strong(existing, fresh.get()) ? *fresh.release() : *existing;
}

int count_cores() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

}  // namespace

int usable_cores() {
  // Not a guarded static: a fork during its initialisation would leave the child waiting for ever.
  static std::atomic<int> cores = 0;
  if (cores.load(std::memory_order_relaxed) == 0) cores = count_cores();
  return cores.load(std::memory_order_relaxed);
}

void parallel_for(int count, void (*task)(void* context, int index), void* context) {
  if (count > 1 && kForkHandler == 0 && pool().try_run(count, task, context)) return;
  for (int index = 0; index < count; ++index) task(context, index);
}

}  // namespace whynan::cpu
