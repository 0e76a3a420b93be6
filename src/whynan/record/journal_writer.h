#pragma once

#include <chrono>
#include <mutex>
#include <set>

#include "whynan/record/live_alerts.h"
#include "whynan/record/site_table.h"
#include "whynan/record/ticker.h"
#include "whynan/trace/journal.h"
#include "whynan/trace/writer.h"

namespace whynan {

struct RecordingOptions {
  std::filesystem::path folder;
  std::filesystem::path spill;
  Level level = Level::kOps;
  int64_t rank = 0;
  int64_t max_trace_bytes = int64_t{1} << 30U;  // 0 for no cap
  bool tells_live = true;                       // warnings and faults go to stderr as they arise
  // For a process that a `watch` block has started: how far its parent had come. It counts on as a fork
  // would.
  std::optional<uint64_t> parent_sequence;
  DType as = DType::kUnknown;  // see Settings
};

// Decides what of one process's recording is written and when, and keeps the journal in memory too.
// Its callers take turns; its own thread writes out what they leave behind when they pause.
class JournalWriter {
 public:
  JournalWriter(const SiteTable& sites, const RecordingOptions& options, bool forked);

  void join_job(int64_t rank, int64_t ranks);
  void note_termination();
  void add_event(const EventView& event);
  void add_event(const Event& event);
  void count_ops(int64_t count);
  // A repeated birth is only counted, unless it reaches a sink.
  void count_birth(const Birth& birth);
  void add_sink(const Birth& birth, Sink sink);
  void note_loss(std::optional<uint64_t> finite_at, bool has_optimizer);
  void note_exception(bool raised);
  void add_loss_scale(const LossScale& scale);
  void add_alert(const Alert& alert);
  void add_rounding(const Rounding& rounding);
  void add_rounding_profile(const RoundingProfile& profile);
  // One of the records from StepSummary to ChartStep, or a birth again with its file and key.
  void add_training(const Record& record);
  void count_shadowed_ops(int64_t count);
  void add_reproducer(const Reproducer& reproducer);
  void add_gap(const std::string& what, bool whole);
  void set_steps(int64_t steps, bool trains);
  // Lets sinks that were repeated too often through again, for a new verdict.
  void forget_repeats() {
    repeats_.clear();
    routine_sinks_.clear();
  }

  // Writes everything that is buffered, with the totals.
  void flush(bool finished = false);

  [[nodiscard]] Journal journal() const;
  [[nodiscard]] int64_t ops() const { return progress_.ops; }
  [[nodiscard]] const std::string& process() const { return writer_.process(); }
  [[nodiscard]] int64_t ranks() const { return process_.ranks; }
  [[nodiscard]] const LiveAlerts& live_alerts() const { return live_alerts_; }

 private:
  struct Repeats {
    int64_t count = 0;
    int64_t last_step = 0;  // that was written
    int64_t last_seen = 0;
    int64_t streak = 0;  // of steps in a row
    int64_t pause = 0;   // in steps, before the next is written
  };

  void add(const Record& record);
  [[nodiscard]] Progress totals() const;
  void count_op();
  void note_change();
  void write_out();
  void tick(bool is_last);
  bool admits(const Birth& birth, const Sink& sink);
  void define_site(uint32_t id);
  void add_birth(const Birth& birth);

  const SiteTable& sites_;
  int64_t max_trace_bytes_;
  mutable std::mutex mutex_;  // against the ticker alone, and never held while the live alerts run
  TraceWriter writer_;
  Process process_;
  std::string encoded_journal_;  // one block of memory, for the reason that SiteTable gives
  Progress progress_;
  std::vector<bool> defined_sites_;
  std::vector<bool> defined_stacks_;
  std::set<uint64_t> written_births_;
  std::map<uint32_t, int64_t> birth_counts_;
  std::map<std::pair<uint32_t, SinkKind>, Repeats> repeats_;
  std::set<std::tuple<uint32_t, SinkKind, bool>> routine_sinks_;  // by birth site
  std::chrono::steady_clock::time_point next_flush_;
  int64_t events_ = 0;
  bool step_matters_ = false;
  bool has_changed_ = false;  // since it was last written out
  int64_t alerts_ = 0;
  int64_t loss_scales_ = 0;
  std::optional<double> lowest_scale_;
  std::optional<LossScale> withheld_scale_;
  bool awaits_skip_ = false;  // a sink was written since the last loss scale
  LiveAlerts live_alerts_;
  Ticker ticker_;  // last, so that it stops first
};

}  // namespace whynan
