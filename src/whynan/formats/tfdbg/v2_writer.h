#pragma once

#include <deque>
#include <filesystem>
#include <memory>
#include <mutex>

#include "whynan/formats/tfdbg/v2_records.h"

namespace whynan::tfdbg {

inline constexpr int64_t kDefaultCircularBufferSize = 1000;

// Writes one set of six files. Thread-safe; every failed write throws WriteError. TensorFlow's reader needs a
// graph before its ops, and those before their traces.
class V2Writer {
 public:
  // With a positive `circular_buffer_size`, only that many executions, and as many traces, are kept from one
  // flush to the next. An empty `run_id` becomes a random one.
  explicit V2Writer(const std::filesystem::path& root, std::string run_id = "",
                    int64_t circular_buffer_size = 0);

  // The process's one writer for `root`, which DebugIdentityV2 writes to. The first caller's settings hold.
  static std::shared_ptr<V2Writer> shared(const std::filesystem::path& root, std::string run_id,
                                          int64_t circular_buffer_size);
  // Flushes and forgets the shared writer for `root`, or all of them if it is empty.
  static void close_shared(const std::filesystem::path& root = {});

  // Records are buffered: call `flush` after the last.
  void add(EncodedRecord record);
  void flush();

 private:
  void write_buffers();

  std::mutex mutex_;
  std::string prefix_;
  int64_t circular_buffer_size_;
  std::array<std::string, kSuffixes.size()> buffers_;
  std::array<std::deque<std::string>, kSuffixes.size()> rings_;
};

}  // namespace whynan::tfdbg
