#include "whynan/record/ticker.h"

#include <pthread.h>

#include <csignal>
#include <set>

namespace whynan {

struct TickerRegistry {
  std::mutex mutex;  // held while a thread starts or ends, and across a fork
  std::set<Ticker*> started;

  // Made as the library loads, so that its fork handlers run inside the recorder's. Never destroyed.
  static TickerRegistry* const instance;

  TickerRegistry() {
    const auto unlock = [] { instance->mutex.unlock(); };
    pthread_atfork(stop_all, unlock, unlock);
  }

  static void stop_all() {
    instance->mutex.lock();
    for (Ticker* ticker : instance->started) ticker->join();
    instance->started.clear();
  }
};

TickerRegistry* const TickerRegistry::instance = new TickerRegistry;

Ticker::Ticker(std::chrono::milliseconds period, std::function<void(bool)> tick)
    : period_(period), tick_(std::move(tick)) {}

Ticker::~Ticker() { stop(); }

void Ticker::start_thread() {
  // The caller may hold a lock that the last tick before a fork is waiting for.
  const std::unique_lock lock(TickerRegistry::instance->mutex, std::try_to_lock);
  if (!lock || is_started_.exchange(true)) return;
  TickerRegistry::instance->started.insert(this);
  should_stop_ = false;
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  try {
    thread_ = std::thread([this] { run(); });
  } catch (const std::system_error&) {  // the program may be at its limit of threads
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

void Ticker::stop() {
  const std::lock_guard lock(TickerRegistry::instance->mutex);
  if (TickerRegistry::instance->started.erase(this) != 0) join();
}

void Ticker::join() {
  std::unique_lock lock(mutex_);
  should_stop_ = true;
  lock.unlock();
  stopped_.notify_one();
  if (thread_.joinable()) thread_.join();
  is_started_ = false;
}

void Ticker::run() {
  pthread_setname_np(pthread_self(), "whynan-trace");
  for (bool is_last = false; !is_last;) {
    std::unique_lock lock(mutex_);
    is_last = stopped_.wait_for(lock, period_, [&] { return should_stop_; });
    lock.unlock();
    try {
      tick_(is_last);
    } catch (const std::exception&) {  // it must never end the program
    }
  }
}

}  // namespace whynan
