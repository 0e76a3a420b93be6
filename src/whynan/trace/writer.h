#pragma once

#include <filesystem>
#include <string>

#include "whynan/trace/codec.h"

namespace whynan {

// Writes one process's journal and event segments. It never throws for a failed write: the journal moves to
// the spill file, events are counted as lost, and problem() says why.
class TraceWriter {
 public:
  static constexpr size_t kSegmentBytes = size_t{16} << 20U;

  TraceWriter(std::filesystem::path folder, std::string process, std::filesystem::path spill = {},
              size_t segment_bytes = kSegmentBytes);

  // Both only buffer; a full block of events is written at once.
  void add(const Record& record);
  void add(const EventView& event);

  void flush_journal();
  void flush_events();

  [[nodiscard]] const std::string& process() const { return process_; }
  [[nodiscard]] const std::string& problem() const { return problem_; }
  [[nodiscard]] int64_t lost_events() const { return lost_events_; }

 private:
  void count_event();
  bool append(const std::string& file_name);

  std::filesystem::path folder_;
  std::string process_;
  std::filesystem::path spill_;
  size_t segment_limit_;
  std::string header_;
  std::string journal_;
  std::string events_;
  std::string frame_;
  std::string problem_;
  bool spilling_ = false;
  int segment_ = 0;
  size_t segment_bytes_ = 0;
  int64_t buffered_events_ = 0;
  int64_t lost_events_ = 0;
};

}  // namespace whynan
