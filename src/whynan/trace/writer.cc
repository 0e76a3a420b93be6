#include "whynan/trace/writer.h"

#include <fmt/core.h>

#include "whynan/base/file.h"
#include "whynan/base/framing.h"

namespace whynan {
namespace {

constexpr size_t kBlockBytes = size_t{128} << 10U;

}  // namespace

TraceWriter::TraceWriter(std::filesystem::path folder, std::string process, std::filesystem::path spill,
                         size_t segment_bytes)
    : folder_(std::move(folder)),
      process_(std::move(process)),
      spill_(std::move(spill)),
      segment_limit_(segment_bytes),
      header_(begin_block(process_)),
      journal_(header_),
      events_(header_) {}

void TraceWriter::add(const Record& record) {
  const bool is_bulk = std::holds_alternative<Event>(record);
  append_record(is_bulk ? events_ : journal_, record);
  if (is_bulk) count_event();
}

void TraceWriter::add(const EventView& event) {
  append_event(events_, event);
  count_event();
}

void TraceWriter::count_event() {
  ++buffered_events_;
  if (events_.size() >= kBlockBytes) flush_events();
}

bool TraceWriter::append(const std::string& file_name) {
  const std::error_code error = append_to_file(folder_ / file_name, frame_);
  if (error && problem_.empty()) problem_ = fmt::format("{}: {}", folder_.string(), error.message());
  return !error;
}

void TraceWriter::flush_journal() {
  if (journal_.size() == header_.size()) return;
  frame_.clear();
  append_frame(frame_, journal_);
  journal_ = header_;
  // A failed write may leave a torn frame, after which the file cannot be read: never go back to it.
  spilling_ = spilling_ || !append(process_ + ".journal");
  if (spilling_ && !spill_.empty()) {
    if (const std::error_code error = append_to_file(spill_, frame_)) {
      problem_ = fmt::format("{}: {}", spill_.string(), error.message());
    }
  }
}

void TraceWriter::flush_events() {
  if (buffered_events_ == 0) return;
  flush_journal();  // sites come before the events that name them
  frame_.clear();
  append_frame(frame_, events_);
  events_ = header_;
  if (segment_bytes_ >= segment_limit_) {
    ++segment_;
    segment_bytes_ = 0;
  }
  segment_bytes_ += frame_.size();
  // After one failure, leave whatever room returns to the program's own files.
  if (!problem_.empty() || !append(fmt::format("{}.{:06}.events", process_, segment_))) {
    lost_events_ += buffered_events_;
  }
  buffered_events_ = 0;
}

}  // namespace whynan
