#include "whynan/capture/journal_keeper.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "whynan/trace/run_folder.h"

namespace whynan {
namespace {

constexpr auto kFlushPeriod = std::chrono::milliseconds(500);
constexpr int64_t kOpsBetweenClockReads = 16;
constexpr int64_t kStepsBetweenRepeats = 100;  // past kMostRepeatedSinks

bool mark_as_new(std::vector<bool>& seen, uint32_t id) {
  if (id < seen.size() && seen[id]) return false;
  seen.resize(std::max<size_t>(seen.size(), size_t{id} + 1));
  return seen[id] = true;
}

}  // namespace

JournalKeeper::JournalKeeper(const SiteTable& sites, const RecordingOptions& options, bool forked)
    : sites_(sites),
      writer_(options.folder, unique_key(fmt::format("p{}", getpid())), options.spill),
      process_{getpid(), options.rank, options.level, forked},
      lookout_(*this, sites, options) {
  add(process_);
  writer_.flush_journal();
}

void JournalKeeper::join_job(int64_t rank, int64_t ranks) {
  process_.rank = rank;
  process_.ranks = ranks;
  add(process_);
  writer_.flush_journal();
}

void JournalKeeper::note_termination() {
  progress_.terminated = true;
  flush();
}

void JournalKeeper::add(const Record& record) {
  writer_.add(record);
  append_record(encoded_journal_, record);
}

Journal JournalKeeper::journal() const {
  Journal journal;
  decode_block(encoded_journal_, [&](std::string_view, Record&& record) { journal.add(std::move(record)); });
  journal.progress = totals();
  return journal;
}

void JournalKeeper::define_site(uint32_t id) {
  if (id == 0 || !mark_as_new(defined_sites_, id)) return;
  const Site site = sites_.site(id);
  if (mark_as_new(defined_stacks_, site.stack)) add(sites_.stack(site.stack));
  add(site);
}

void JournalKeeper::add_event(const EventView& event) {
  define_site(event.site);
  writer_.add(event);
  lookout_.see(event);
  count_op();
}

void JournalKeeper::add_event(const Event& event) {
  define_site(event.site);
  writer_.add(Record(event));
  lookout_.see(event);
  count_op();
}

void JournalKeeper::count_op() {
  ++progress_.ops;
  if (events_++ % kOpsBetweenClockReads == 0 && std::chrono::steady_clock::now() >= next_flush_) flush();
}

void JournalKeeper::add_birth(const Birth& birth) {
  if (!written_births_.insert(birth.id).second) return;
  define_site(birth.site);
  for (const Evidence& operand : birth.operands) define_site(operand.producer);
  for (const uint32_t mask : birth.masks) define_site(mask);
  add(birth);
}

void JournalKeeper::count_birth(const Birth& birth) {
  if (birth_counts_[birth.site]++ == 0) add_birth(birth);
}

void JournalKeeper::add_sink(const Birth& birth, Sink sink) {
  Repeats& repeats = repeats_[{birth.site, sink.kind}];
  const int64_t step = sink.step.value_or(0);
  if (repeats.count >= kMostRepeatedSinks && step < repeats.last_step + kStepsBetweenRepeats) return;
  repeats = {repeats.count + 1, step};
  add_birth(birth);
  define_site(sink.site);
  for (const Hop& hop : sink.path) define_site(hop.site);
  using std::chrono::system_clock;
  sink.time =
      std::chrono::duration_cast<std::chrono::microseconds>(system_clock::now().time_since_epoch()).count();
  add(sink);
  flush();
  lookout_.see(sink);
  step_matters_ = true;
}

void JournalKeeper::add_loss_scale(const LossScale& scale) {
  add(scale);
  writer_.flush_journal();
  lookout_.see(scale);
}

void JournalKeeper::add_alert(const Alert& alert) {
  define_site(alert.site);
  define_site(alert.limit_site);
  add(alert);
  flush();
}

void JournalKeeper::add_reproducer(const Reproducer& reproducer) {
  add(reproducer);
  writer_.flush_journal();
}

void JournalKeeper::add_gap(const std::string& what, bool whole) {
  const auto gap = std::find_if(progress_.gaps.begin(), progress_.gaps.end(),
                                [&](const Gap& known) { return known.what == what; });
  if (gap != progress_.gaps.end()) {
    ++gap->count;
    return;
  }
  progress_.gaps.push_back({what, 1, whole});
  flush();
}

void JournalKeeper::set_steps(int64_t steps, bool trains) {
  const bool advanced = steps != progress_.steps;
  progress_.steps = steps;
  progress_.trains = trains;
  // Whether training went on after a sink decides its verdict, so that must outlive a kill.
  if (advanced && std::exchange(step_matters_, false)) flush();
  if (advanced) lookout_.step_ended(steps);
}

Progress JournalKeeper::totals() const {
  Progress totals = progress_;
  totals.lost_events = writer_.lost_events();
  if (!writer_.problem().empty()) {
    totals.gaps.push_back({"the trace could not be written to " + writer_.problem(), 1});
  }
  for (const auto& [site, count] : birth_counts_) totals.births.push_back({site, count});
  return totals;
}

void JournalKeeper::flush(bool finished) {
  writer_.flush_events();
  writer_.flush_journal();
  progress_.finished = finished;
  writer_.add(totals());
  writer_.flush_journal();
  next_flush_ = std::chrono::steady_clock::now() + kFlushPeriod;
}

}  // namespace whynan
