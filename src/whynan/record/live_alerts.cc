#include "whynan/record/live_alerts.h"

#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <csignal>
#include <deque>
#include <utility>

#include "whynan/analysis/forecast/small_gradients.h"
#include "whynan/blame/alerts.h"
#include "whynan/blame/symptoms.h"
#include "whynan/blame/verdict.h"
#include "whynan/record/journal_writer.h"
#include "whynan/record/news.h"
#include "whynan/trace/sinks.h"

namespace whynan {
namespace {

// A live verdict reads the whole journal. After the first few, they get this share of the time.
constexpr int kFreeVerdicts = 8;
constexpr int kRestPerVerdict = 200;
// A finding on training may be withdrawn, as when the loss comes back. Its line waits for so many steps.
constexpr int64_t kStepsInDoubt = 16;

// False if stderr has no room. Waiting could deadlock: its reader may be a thread that needs the caller's
// locks.
bool try_to_print(std::string line) {
  pollfd target{.fd = STDERR_FILENO, .events = POLLOUT};
  if (poll(&target, 1, 0) != 1) return false;
  if (target.revents != POLLOUT) return true;
  line.resize(std::min<size_t>(line.size(), PIPE_BUF - 1));  // a pipe with room takes that much whole
  line += '\n';
  sigset_t broken_pipe;
  sigset_t before;
  sigemptyset(&broken_pipe);
  sigaddset(&broken_pipe, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &broken_pipe, &before);
  if (write(STDERR_FILENO, line.data(), line.size()) < 0 && errno == EPIPE) {
    const timespec at_once{};
    sigtimedwait(&broken_pipe, nullptr, &at_once);
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return true;
}

const Health& health_in(const OutputView& output) { return *output.health; }
const Health& health_in(const Output& output) { return output.health; }

}  // namespace

struct LiveAlerts::State {
  State(JournalWriter& journal_writer, const SiteTable& sites, bool tells_live)
      : journal_writer_(journal_writer),
        tells_live_(tells_live),
        growth_([&sites](uint32_t id) { return sites.site(id); }),
        flushes_([&sites](uint32_t id) { return sites.site(id); }) {}

  template <class AnyEvent>
  void see(const AnyEvent& event, int64_t step) {
    sequence_ = event.sequence;
    Peak peak{event.site, step, -1};
    for (const auto& output : event.outputs) {
      const Health& health = health_in(output);
      if (!is_inexact(output.dtype) || !health.knows(Health::kLargest)) continue;
      // A loss may come with the count that it was divided by.
      if (health.largest > peak.largest && (peak.largest < 0 || health.count > 1))
        peak = {event.site, step, health.largest, output.dtype, health.count};
    }
    if (peak.largest < 0) return;
    const bool reads_previous = !event.inputs.empty() && event.inputs.back() == previous_;
    growth_.add(peak);
    flushes_.add(peak, reads_previous ? previous_largest_ : 0);
    previous_ = event.outputs[0].value;
    previous_largest_ = peak.largest;
  }

  void see(const LossScale& scale) {
    growth_.expect_scaled_gradients();
    raise(scales_.add(scale));
  }

  void see(const Sink& sink) {
    sequence_ = std::max(sequence_, sink.sequence);
    if (!may_be_harm(sink)) return;
    latest_sink_ = std::max(latest_sink_, sink.sequence);
    if (!trains_) tell_faults();
  }

  void step_ended() {
    trains_ = true;
    raise(growth_.end_step());
    raise(flushes_.end_step());
    // A scaler, or the program's own test, may come only after the step has been counted.
    settled_ = std::exchange(sink_a_step_ago_, latest_sink_);
    if (judged_ < latest_sink_) tell_faults();
    tell_symptoms();
    print_lines();
  }

  [[nodiscard]] int64_t wants_steps_until() const { return growth_.wants_steps_until(); }

 private:
  void raise(std::optional<Alert> alert) {
    if (!alert || !raised_.insert(alert->kind).second) return;
    alert->sequence = sequence_;
    if (alert->kind == AlertKind::kFallingScale) alert->site = last_overflow();
    journal_writer_.add_alert(*alert);
    if (!tells_live_ || !told_sites_.empty()) return;
    const Journal journal = journal_writer_.journal();
    if (const std::optional<Finding> finding = finding_of(journal, *alert))
      lines_.push_back(live_line(*finding, journal.process));
    print_lines();
  }

  [[nodiscard]] uint32_t last_overflow() const {
    const Journal journal = journal_writer_.journal();
    for (auto sink = journal.sinks.rbegin(); sink != journal.sinks.rend(); ++sink) {
      const auto birth = journal.births.find(sink->birth);
      if (birth != journal.births.end() && may_be_harm(*sink) && birth->second.kind == BirthKind::kOverflow)
        return birth->second.site;
    }
    return 0;
  }

  void tell_faults() try {
    if (!tells_live_) return;
    const auto start = std::chrono::steady_clock::now();
    if (verdicts_ >= kFreeVerdicts && start < next_verdict_) return;
    ++verdicts_;
    judged_ = settled_;
    Journal journal = journal_writer_.journal();
    trains_ |= journal.progress.trains;
    const Process process = journal.process;
    for (const Finding& fault : settled_faults(std::move(journal), settled_)) {
      if (told_sites_.insert(fault.birth.site).second) lines_.push_back(live_line(fault, process));
    }
    next_verdict_ = start + (std::chrono::steady_clock::now() - start) * kRestPerVerdict;
    print_lines();
  } catch (const std::exception&) {
    tells_live_ = false;  // the program must run on, and the final verdict still comes
  }

  void tell_symptoms() try {
    ++steps_;
    // A fault explains whatever the training then does.
    if (!tells_live_ || !told_sites_.empty()) return;
    const auto is_due = [&](const auto& doubt) { return doubt.second <= steps_; };
    if (news_ == news_count && std::ranges::none_of(doubts_, is_due)) return;
    news_ = news_count;
    const Journal journal = journal_writer_.journal();
    std::erase_if(doubts_, [&](const auto& doubt) { return !journal.symptoms.contains(doubt.first); });
    for (const auto& [key, symptom] : journal.symptoms) {
      // A loss that is on its way to an overflow gets the early warning, which says more.
      if (symptom.kind == SymptomKind::kDivergence) continue;
      // Nothing undoes an update that was too large.
      const int64_t wait = symptom.kind == SymptomKind::kUpdateTooLarge ? 0 : kStepsInDoubt;
      if (!is_due(*doubts_.try_emplace(key, steps_ + wait).first)) continue;
      doubts_.erase(key);
      if (!told_symptoms_.insert(symptom.kind).second) continue;
      if (const std::optional<Finding> finding = finding_of(journal, symptom))
        lines_.push_back(live_line(*finding, journal.process));
    }
  } catch (const std::exception&) {
    tells_live_ = false;
  }

  void print_lines() {
    while (!lines_.empty() && try_to_print(lines_.front())) lines_.pop_front();
  }

  JournalWriter& journal_writer_;
  bool tells_live_;
  GrowthForecast growth_;
  FlushWatch flushes_;
  ScaleWatch scales_;
  ValueId previous_;
  double previous_largest_ = 0;
  uint64_t sequence_ = 0;
  std::set<AlertKind> raised_;

  bool trains_ = false;

  int64_t steps_ = 0;
  int64_t news_ = news_count;
  std::map<decltype(Journal::symptoms)::key_type, int64_t> doubts_;  // until which step
  std::set<SymptomKind> told_symptoms_;

  // Sequence numbers of sinks.
  uint64_t latest_sink_ = 0;
  uint64_t sink_a_step_ago_ = 0;
  uint64_t settled_ = 0;
  uint64_t judged_ = 0;
  int64_t verdicts_ = 0;
  std::chrono::steady_clock::time_point next_verdict_;
  std::set<uint32_t> told_sites_;
  std::deque<std::string> lines_;
};

LiveAlerts::LiveAlerts(JournalWriter& journal_writer, const SiteTable& sites, const RecordingOptions& options)
    : state_(std::make_unique<State>(journal_writer, sites, options.tells_live)) {}
LiveAlerts::~LiveAlerts() = default;

void LiveAlerts::see(const EventView& event) { state_->see(event, event.step); }
void LiveAlerts::see(const Event& event) { state_->see(event, event.step.value_or(0)); }
void LiveAlerts::see(const LossScale& scale) { state_->see(scale); }
void LiveAlerts::see(const Sink& sink) { state_->see(sink); }
void LiveAlerts::step_ended() { state_->step_ended(); }
int64_t LiveAlerts::wants_steps_until() const { return state_->wants_steps_until(); }

}  // namespace whynan
