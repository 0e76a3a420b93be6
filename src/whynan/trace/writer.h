#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "whynan/trace/codec.h"

namespace whynan {

class Presence;
class Thinner;

// Writes one process's journal and event segments. It never throws for a failed write: the journal moves to
// the spill file, events are counted as lost, and problem() says why.
class TraceWriter {
 public:
  static constexpr size_t kSegmentBytes = size_t{16} << 20U;

  TraceWriter(std::filesystem::path folder, std::string process, std::filesystem::path spill = {},
              size_t segment_bytes = kSegmentBytes);
  ~TraceWriter();  // writes nothing, so a forked child may drop its copy

  // Before the first event. The cap is for the whole folder, whoever else writes to it.
  void keep_within(int64_t max_trace_bytes);
  void keep_detail_near(uint64_t sequence);

  // Both only buffer; a full block of events is written at once.
  void add(const Record& record);
  void add(const EventView& event);

  void flush_journal();
  void flush_events();
  // With one block that says all that the journal says.
  void replace_journal(std::string_view block);
  // Now and then: shows that the process lives, and makes room for others.
  void tend();
  // From its first Run or Process record until this, or the writer's end, readers see the process as running.
  void leave();

  [[nodiscard]] const std::string& process() const { return process_; }
  [[nodiscard]] const std::string& problem() const { return problem_; }
  [[nodiscard]] int64_t lost_events() const { return lost_events_; }
  [[nodiscard]] size_t journal_bytes() const { return journal_bytes_; }
  [[nodiscard]] int64_t thinned_events() const;
  // Those of ended workers whose journals this process has removed.
  [[nodiscard]] int64_t adopted_ops() const;

 private:
  [[nodiscard]] bool thins() const { return thinner_ && problem_.empty(); }
  void begin_event(uint64_t sequence, int64_t step);
  void see_output(uint32_t site, DType dtype, const Health& health);
  void end_event();
  void close_block();
  // Whether all went well.
  bool note(std::error_code error);

  std::filesystem::path folder_;
  std::string process_;
  std::filesystem::path spill_;
  std::filesystem::perms mode_;
  size_t segment_limit_;
  std::string header_;
  std::string journal_;
  std::string events_;
  std::string blocks_;  // of events, framed and not yet written
  std::string frame_;
  std::string problem_;
  bool spilling_ = false;
  int segment_ = 0;
  size_t segment_bytes_ = 0;
  int64_t buffered_events_ = 0;
  int64_t lost_events_ = 0;
  int64_t added_events_ = 0;
  size_t journal_bytes_ = 0;
  std::unique_ptr<Presence> presence_;
  std::unique_ptr<Thinner> thinner_;
};

}  // namespace whynan
