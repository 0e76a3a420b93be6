#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace whynan {

// Calls a function now and then, on a thread that takes no signals. Before a fork the thread makes a last
// call and ends: the child inherits no lock or half-written file, and Python has no thread of ours to warn
// of.
class Ticker {
 public:
  Ticker(std::chrono::milliseconds period, std::function<void(bool is_last)> tick);
  ~Ticker();
  Ticker(const Ticker&) = delete;
  Ticker& operator=(const Ticker&) = delete;

  // Needed again after a fork. If no thread is to be had, there are no ticks.
  void start() {
    if (!is_started_.load(std::memory_order_relaxed)) start_thread();
  }
  // Waits for the last call.
  void stop();

 private:
  friend struct TickerRegistry;
  void start_thread();
  void join();
  void run();

  std::chrono::milliseconds period_;
  std::function<void(bool)> tick_;
  std::atomic<bool> is_started_ = false;
  std::mutex mutex_;
  std::condition_variable stopped_;
  bool should_stop_ = false;
  std::thread thread_;
};

}  // namespace whynan
