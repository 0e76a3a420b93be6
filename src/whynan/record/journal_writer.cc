#include "whynan/record/journal_writer.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "whynan/record/news.h"
#include "whynan/trace/run_folder.h"
#include "whynan/trace/sinks.h"

namespace whynan {
namespace {

constexpr auto kFlushPeriod = std::chrono::milliseconds(500);
constexpr auto kTickPeriod = std::chrono::milliseconds(200);
constexpr int64_t kOpsBetweenClockReads = 16;
constexpr int64_t kStepsBetweenRepeats = 100;  // past kMaxRepeatedSinks
constexpr int64_t kLongestPause = int64_t{1} << 40U;
// Harm in so many steps in a row may be a fault, though the same was pardoned before.
constexpr int64_t kSuspectStreak = 4;
constexpr int64_t kMaxAlerts = 1000;
constexpr int64_t kMaxPlainLossScales = 2000;
constexpr size_t kMaxStaleBytes = size_t{256} << 10U;
constexpr size_t kLargeJournal = size_t{16} << 20U;

// A part of the cap, but no more than `most`.
size_t part_of(int64_t cap, int64_t parts, size_t most) {
  return cap > 0 ? std::min(static_cast<size_t>(cap / parts), most) : most;
}

bool mark_as_new(std::vector<bool>& seen, uint32_t id) {
  if (id < seen.size() && seen[id]) return false;
  seen.resize(std::max<size_t>(seen.size(), size_t{id} + 1));
  return seen[id] = true;
}

}  // namespace

JournalWriter::JournalWriter(const SiteTable& sites, const RecordingOptions& options, bool forked)
    : sites_(sites),
      max_trace_bytes_(options.max_trace_bytes),
      writer_(options.folder, unique_key(fmt::format("p{}", getpid())), options.spill),
      process_{getpid(), options.rank, options.level, forked},
      encoded_journal_(begin_block(writer_.process())),
      live_alerts_(*this, sites, options),
      ticker_(kTickPeriod, [this](bool is_last) { tick(is_last); }) {
  if (options.level != Level::kSentinel) progress_.shadowed_ops = 0;
  if (max_trace_bytes_ > 0) writer_.keep_within(max_trace_bytes_);
  add(process_);
  writer_.flush_journal();
}

void JournalWriter::join_job(int64_t rank, int64_t ranks) {
  const std::lock_guard lock(mutex_);
  process_.rank = rank;
  process_.ranks = ranks;
  add(process_);
  writer_.flush_journal();
}

void JournalWriter::note_termination() {
  const std::lock_guard lock(mutex_);
  progress_.terminated = true;
  write_out();
}

void JournalWriter::add(const Record& record) {
  writer_.add(record);
  append_record(encoded_journal_, record);
}

Journal JournalWriter::journal() const {
  const std::lock_guard lock(mutex_);
  Journal journal;
  decode_block(encoded_journal_, [&](std::string_view, Record&& record) { journal.add(std::move(record)); });
  journal.progress = totals();
  return journal;
}

void JournalWriter::define_site(uint32_t id) {
  if (id == 0 || !mark_as_new(defined_sites_, id)) return;
  const Site site = sites_.site(id);
  if (mark_as_new(defined_stacks_, site.stack)) add(sites_.stack(site.stack));
  add(site);
}

void JournalWriter::add_event(const EventView& event) {
  std::unique_lock lock(mutex_);
  define_site(event.site);
  writer_.add(event);
  count_op();
  lock.unlock();
  live_alerts_.see(event);
}

void JournalWriter::add_event(const Event& event) {
  std::unique_lock lock(mutex_);
  define_site(event.site);
  writer_.add(Record(event));
  count_op();
  lock.unlock();
  live_alerts_.see(event);
}

void JournalWriter::count_op() {
  ++progress_.ops;
  note_change();
}

void JournalWriter::count_ops(int64_t count) {
  const std::lock_guard lock(mutex_);
  progress_.ops += count;
  note_change();
}

void JournalWriter::note_change() {
  has_changed_ = true;
  ticker_.start();
  // A busy program does not count on the ticker, which a full machine may keep waiting.
  if (events_++ % kOpsBetweenClockReads == 0 && std::chrono::steady_clock::now() >= next_flush_) write_out();
}

void JournalWriter::tick(bool is_last) {
  const std::lock_guard lock(mutex_);
  const auto thinned = [&] { return writer_.thinned_events() + writer_.adopted_ops(); };
  const int64_t before = thinned();
  if (!is_last) writer_.tend();
  const bool is_due = is_last || std::chrono::steady_clock::now() >= next_flush_;
  if ((has_changed_ && is_due) || thinned() != before) write_out();
}

void JournalWriter::add_birth(const Birth& birth) {
  if (!written_births_.insert(birth.id).second) return;
  define_site(birth.site);
  for (const Evidence& operand : birth.operands) define_site(operand.producer);
  for (const uint32_t mask : birth.masks) define_site(mask);
  add(birth);
}

void JournalWriter::count_birth(const Birth& birth) {
  const std::lock_guard lock(mutex_);
  if (birth_counts_[birth.site]++ == 0) add_birth(birth);
  note_change();
}

// Harm that never lets up is written ever more rarely, so the journal grows as the logarithm of the steps.
bool JournalWriter::admits(const Birth& birth, const Sink& sink) {
  Repeats& repeats = repeats_[{birth.site, sink.kind}];
  const int64_t step = sink.step.value_or(0);
  const int64_t quiet = step - std::exchange(repeats.last_seen, step);
  if (quiet != 0) repeats.streak = quiet == 1 ? repeats.streak + 1 : 1;
  const bool is_news = repeats.count == 0 || (quiet == 1 && repeats.streak == kSuspectStreak);
  if (is_news && may_be_harm(sink)) {
    writer_.keep_detail_near(birth.sequence);
    writer_.keep_detail_near(sink.sequence);
  }
  const bool has_room = encoded_journal_.size() < part_of(max_trace_bytes_, 8, kLargeJournal);
  if (repeats.count == 0 || (quiet >= kStepsBetweenRepeats && has_room)) repeats.pause = kStepsBetweenRepeats;
  if (repeats.count >= kMaxRepeatedSinks) {
    if (step < repeats.last_step + repeats.pause) return false;
    repeats.pause = std::min(repeats.pause + repeats.pause / 8, kLongestPause);
  }
  ++repeats.count;
  repeats.last_step = step;
  return true;
}

void JournalWriter::add_sink(const Birth& birth, Sink sink) {
  std::unique_lock lock(mutex_);
  // One of each is enough to say why a value was excused. A receiver needs every send, though.
  const bool is_routine =
      (is_expected(sink) && sink.kind != SinkKind::kSent) || sink.kind == SinkKind::kFiltered;
  // A result that is nothing but placeholders is judged otherwise than one with gaps.
  const bool is_all_bad = sink.bad_elements == sink.elements;
  if (is_routine ? !routine_sinks_.emplace(birth.site, sink.kind, is_all_bad).second : !admits(birth, sink))
    return;
  add_birth(birth);
  define_site(sink.site);
  for (const Hop& hop : sink.path) define_site(hop.site);
  using std::chrono::system_clock;
  sink.time =
      std::chrono::duration_cast<std::chrono::microseconds>(system_clock::now().time_since_epoch()).count();
  if (const auto scale = std::exchange(withheld_scale_, std::nullopt)) add(*scale);
  add(sink);
  if (is_routine) return note_change();
  write_out();
  step_matters_ = awaits_skip_ = true;
  lock.unlock();
  live_alerts_.see(sink);
}

void JournalWriter::note_loss(std::optional<uint64_t> finite_at, bool has_optimizer) {
  const std::lock_guard lock(mutex_);
  progress_.last_finite_loss = finite_at.value_or(progress_.last_finite_loss);
  progress_.has_optimizer = has_optimizer;
}

void JournalWriter::note_exception(bool raised) {
  const std::lock_guard lock(mutex_);
  progress_.raised = raised;
}

void JournalWriter::add_loss_scale(const LossScale& scale) {
  std::unique_lock lock(mutex_);
  // A verdict needs only the skips that excuse a written sink, and those of a collapse.
  const bool is_lowest = !lowest_scale_ || scale.scale < *lowest_scale_;
  if (is_lowest) lowest_scale_ = scale.scale;
  withheld_scale_.reset();
  if (std::exchange(awaits_skip_, false) || is_lowest || loss_scales_ < kMaxPlainLossScales) {
    ++loss_scales_;
    add(scale);
    writer_.flush_journal();
  } else {
    withheld_scale_ = scale;
  }
  lock.unlock();
  live_alerts_.see(scale);
}

void JournalWriter::add_alert(const Alert& alert) {
  if (++alerts_ > kMaxAlerts)
    return add_gap(fmt::format("early warnings after the first {}", kMaxAlerts), false);
  const std::lock_guard lock(mutex_);
  define_site(alert.site);
  define_site(alert.limit_site);
  add(alert);
  ++news_count;
  writer_.keep_detail_near(alert.sequence);
  write_out();
}

void JournalWriter::add_rounding(const Rounding& rounding) {
  const std::lock_guard lock(mutex_);
  for (const uint32_t site : {rounding.site, rounding.amplifier, rounding.sink_site}) define_site(site);
  for (const uint32_t site : rounding.other_sites) define_site(site);
  add(rounding);
  ++news_count;
  write_out();
}

void JournalWriter::add_rounding_profile(const RoundingProfile& profile) {
  const std::lock_guard lock(mutex_);
  define_site(profile.sink_site);
  for (const SiteError& module : profile.modules) define_site(module.site);
  add(profile);
  write_out();
}

void JournalWriter::add_training(const Record& record) {
  const std::lock_guard lock(mutex_);
  const auto* symptom = std::get_if<Symptom>(&record);
  if (symptom == nullptr) {
    // The charts give way to what a verdict needs.
    const bool has_room = encoded_journal_.size() < part_of(max_trace_bytes_, 32, kLargeJournal / 4);
    const bool is_for_charts = std::holds_alternative<StepSummary>(record) ||
                               (std::holds_alternative<ParameterTable>(record) && process_.ranks < 2);
    if (has_room || !is_for_charts) add(record);
    has_changed_ = true;
    return;
  }
  define_site(symptom->site);
  add(record);
  ++news_count;
  writer_.keep_detail_near(symptom->sequence);
  write_out();
}

void JournalWriter::count_shadowed_ops(int64_t count) {
  const std::lock_guard lock(mutex_);
  progress_.shadowed_ops = progress_.shadowed_ops.value_or(0) + count;
  has_changed_ = true;
}

void JournalWriter::add_reproducer(const Reproducer& reproducer) {
  const std::lock_guard lock(mutex_);
  add(reproducer);
  writer_.flush_journal();
}

void JournalWriter::add_gap(const std::string& what, bool whole) {
  const std::lock_guard lock(mutex_);
  const auto gap = std::find_if(progress_.gaps.begin(), progress_.gaps.end(),
                                [&](const Gap& known) { return known.what == what; });
  if (gap != progress_.gaps.end()) {
    ++gap->count;
    return note_change();
  }
  progress_.gaps.push_back({what, 1, whole});
  write_out();
}

void JournalWriter::set_steps(int64_t steps, bool trains) {
  const bool advanced = steps != progress_.steps;
  if (!advanced && trains == progress_.trains) return;
  std::unique_lock lock(mutex_);
  progress_.steps = steps;
  progress_.trains = trains;
  note_change();
  // Whether training went on after a sink decides its verdict, so that must outlive a kill.
  if (advanced && std::exchange(step_matters_, false)) write_out();
  lock.unlock();
  if (advanced) live_alerts_.step_ended();
}

Progress JournalWriter::totals() const {
  Progress totals = progress_;
  totals.lost_events = writer_.lost_events();
  totals.thinned_events = writer_.thinned_events();
  totals.ops += writer_.adopted_ops();
  if (!writer_.problem().empty()) {
    totals.gaps.push_back({"the trace could not be written to " + writer_.problem(), 1});
  }
  for (const auto& [site, count] : birth_counts_) totals.births.push_back({site, count});
  return totals;
}

void JournalWriter::flush(bool finished) {
  if (finished) ticker_.stop();
  const std::lock_guard lock(mutex_);
  progress_.finished = finished;
  write_out();
  if (finished) writer_.leave();
}

void JournalWriter::write_out() {
  writer_.flush_events();
  writer_.flush_journal();
  const Progress now = totals();
  writer_.add(now);
  writer_.flush_journal();
  // Each Progress makes the one before it useless.
  const size_t stale_bytes = part_of(max_trace_bytes_, 256, kMaxStaleBytes);
  if (writer_.journal_bytes() > 2 * encoded_journal_.size() + stale_bytes) {
    std::string block = encoded_journal_;
    append_record(block, now);
    writer_.replace_journal(block);
  }
  has_changed_ = false;
  next_flush_ = std::chrono::steady_clock::now() + kFlushPeriod;
}

}  // namespace whynan
