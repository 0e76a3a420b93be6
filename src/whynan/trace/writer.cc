#include "whynan/trace/writer.h"

#include <fmt/core.h>

#include "whynan/base/file.h"
#include "whynan/base/framing.h"
#include "whynan/trace/presence.h"
#include "whynan/trace/roster.h"
#include "whynan/trace/run_folder.h"
#include "whynan/trace/thinner.h"

namespace whynan {
namespace {

constexpr size_t kBlockBytes = size_t{128} << 10U;

}  // namespace

TraceWriter::TraceWriter(std::filesystem::path folder, std::string process, std::filesystem::path spill,
                         size_t segment_bytes)
    : folder_(std::move(folder)),
      process_(std::move(process)),
      spill_(std::move(spill)),
      mode_(trace_file_mode(folder_)),
      segment_limit_(segment_bytes),
      header_(begin_block(process_)),
      journal_(header_),
      events_(header_) {}

TraceWriter::~TraceWriter() = default;

void TraceWriter::keep_within(int64_t max_trace_bytes) {
  thinner_ = std::make_unique<Thinner>(folder_, process_, max_trace_bytes);
}

void TraceWriter::add(const Record& record) {
  if (const auto* event = std::get_if<Event>(&record)) {
    begin_event(event->sequence, event->step.value_or(0));
    for (const Output& output : event->outputs) see_output(event->site, output.dtype, output.health);
    append_record(events_, record);
    return end_event();
  }
  const bool begins = std::holds_alternative<Run>(record) || std::holds_alternative<Process>(record);
  if (begins && !presence_) presence_ = std::make_unique<Presence>(folder_, process_);
  append_record(journal_, record);
  // The journal of a worker that meets no non-finite value may be removed to make room.
  const auto* about = std::get_if<Process>(&record);
  const bool is_kept = about != nullptr ? !about->forked : begins || std::holds_alternative<Birth>(record);
  if (is_kept && presence_ && presence_->needs_listing()) {
    flush_journal();
    if (!spilling_) add_to_roster(folder_, process_);
  }
}

void TraceWriter::add(const EventView& event) {
  begin_event(event.sequence, event.step);
  for (const OutputView& output : event.outputs) see_output(event.site, output.dtype, *output.health);
  append_event(events_, event);
  end_event();
}

void TraceWriter::begin_event(uint64_t sequence, int64_t step) {
  if (!thins()) return;
  if (thinner_->is_stretch_over(step, events_.size())) {
    close_block();
    if (thinner_->is_segment_full()) {
      flush_events();
      thinner_->begin_segment(++segment_);
      if (thins()) note(thinner_->thin(Thinner::Occasion::kNewSegment));
    }
    thinner_->begin_stretch(sequence);
  }
  // This lets a reader see which blocks are missing, and which it has had already.
  if (events_.size() == header_.size())
    append_record(events_, Progress{.ops = added_events_, .steps = thinner_->last_step()});
  thinner_->add_event(sequence, step);
}

void TraceWriter::see_output(uint32_t site, DType dtype, const Health& health) {
  if (thins() && is_inexact(dtype) && health.knows(Health::kLargest))
    thinner_->add_magnitude(site, health.largest);
}

void TraceWriter::end_event() {
  ++added_events_;
  ++buffered_events_;
  if (blocks_.size() + events_.size() >= kBlockBytes) flush_events();
}

void TraceWriter::close_block() {
  if (events_.size() == header_.size()) return;
  const size_t start = blocks_.size();
  append_frame(blocks_, events_);
  events_ = header_;
  if (thins()) thinner_->add_bytes(blocks_.size() - start);
}

bool TraceWriter::note(std::error_code error) {
  if (error && problem_.empty()) problem_ = fmt::format("{}: {}", folder_.string(), error.message());
  return !error;
}

void TraceWriter::flush_journal() {
  if (journal_.size() == header_.size()) return;
  frame_.clear();
  append_frame(frame_, journal_);
  journal_ = header_;
  journal_bytes_ += frame_.size();
  // A failed write may leave a torn frame, after which the file cannot be read: never go back to it.
  spilling_ = spilling_ || !note(append_to_file(folder_ / (process_ + ".journal"), frame_, mode_));
  if (spilling_ && !spill_.empty()) {
    if (const std::error_code error = append_to_file(spill_, frame_)) {
      problem_ = fmt::format("{}: {}", spill_.string(), error.message());
    }
  }
}

void TraceWriter::replace_journal(std::string_view block) {
  flush_journal();
  std::string frame;
  append_frame(frame, block);
  // If this fails the old journal stands, and the next try is as far off as after a success.
  if (!spilling_) (void)replace_file(folder_ / (process_ + ".journal"), process_, frame);
  journal_bytes_ = frame.size();
}

void TraceWriter::flush_events() {
  if (buffered_events_ == 0) return;
  flush_journal();  // sites come before the events that name them
  close_block();
  if (!thinner_ && segment_bytes_ >= segment_limit_) {
    ++segment_;
    segment_bytes_ = 0;
  }
  segment_bytes_ += blocks_.size();
  // After one failure, leave whatever room returns to the program's own files.
  if (!problem_.empty() || !note(append_to_file(segment_path(folder_, process_, segment_), blocks_, mode_))) {
    lost_events_ += buffered_events_;
  }
  blocks_.clear();
  buffered_events_ = 0;
}

void TraceWriter::keep_detail_near(uint64_t sequence) {
  if (thinner_) thinner_->keep_detail_near(sequence);
}

void TraceWriter::tend() {
  if (presence_) presence_->renew();
  if (thins()) note(thinner_->thin(Thinner::Occasion::kTick));
}

void TraceWriter::leave() { presence_.reset(); }

int64_t TraceWriter::thinned_events() const { return thinner_ ? thinner_->thinned().events : 0; }
int64_t TraceWriter::adopted_ops() const { return thinner_ ? thinner_->thinned().ops : 0; }

}  // namespace whynan
