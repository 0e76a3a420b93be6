#include "whynan/record/live_findings.h"

#include <algorithm>
#include <utility>

#include "whynan/blame/phrases.h"
#include "whynan/blame/verdict.h"
#include "whynan/record/news.h"

namespace whynan {
namespace {

// A look reads the whole journal. After the first few, they get this share of the time.
constexpr int kFreeLooks = 32;
constexpr int kRestPerLook = 200;

bool has_birth(const Finding& finding) { return finding.birth.id != 0; }

}  // namespace

LiveFindings::LiveFindings(const Recorder::Mark& since)
    : since_(since),
      news_(news_count),
      step_(Recorder::instance().step()),
      seen_sinks_(Recorder::instance().sink_count()),
      sinks_a_step_ago_(seen_sinks_),
      settled_sinks_(seen_sinks_),
      judged_sinks_(seen_sinks_) {}

bool LiveFindings::may_have_news() {
  Recorder& recorder = Recorder::instance();
  const int64_t sinks = recorder.sink_count();
  // A scaler, or the program's own test, may come only after the step has been counted.
  if (const int64_t step = recorder.step(); std::exchange(step_, step) != step) {
    settled_ = std::exchange(sequence_a_step_ago_, recorder.sequence());
    settled_sinks_ = std::exchange(sinks_a_step_ago_, sinks);
  }
  if (news_ == news_count && seen_sinks_ == sinks && judged_sinks_ == settled_sinks_) return false;
  if (looks_ >= kFreeLooks && std::chrono::steady_clock::now() < next_look_) return false;
  ++looks_;
  news_ = news_count;
  seen_sinks_ = sinks;
  judged_sinks_ = settled_sinks_;
  return true;
}

std::set<uint32_t> LiveFindings::settled_sites() const {
  Journal journal;
  Recorder::instance().with_journal(
      [&](JournalWriter& writer, const Moment&) { journal = writer.journal(); });
  std::erase_if(journal.sinks, [&](const Sink& sink) { return sink.sequence < since_.sequence; });
  std::set<uint32_t> sites;
  for (const Finding& fault : settled_faults(std::move(journal), settled_)) sites.insert(fault.birth.site);
  return sites;
}

std::optional<Report> LiveFindings::take() {
  if (!may_have_news()) return std::nullopt;
  const auto start = std::chrono::steady_clock::now();
  Report report = Recorder::instance().report(since_, true);
  const auto settled =
      std::ranges::any_of(report.findings, has_birth) ? settled_sites() : std::set<uint32_t>();
  std::erase_if(report.findings, [&](const Finding& finding) {
    if (has_birth(finding))
      return finding.severity != Severity::kFault || !settled.contains(finding.birth.site);
    // A finding on training may yet take the place of one on the rounding of an update.
    return finding.error && finding.phase == Phase::kOptimizer && !finding.is_of_training;
  });
  drop_told(report);
  next_look_ = start + (std::chrono::steady_clock::now() - start) * kRestPerLook;
  return report.findings.empty() ? std::nullopt : std::optional(std::move(report));
}

Report LiveFindings::take_rest(Report report) {
  drop_told(report);
  return report;
}

void LiveFindings::drop_told(Report& report) {
  std::vector<Finding> fresh;
  for (Finding& finding : report.findings) {
    const Key key = has_birth(finding) ? Key(finding.birth.site, "", place(finding.stack))
                    : finding.error && !finding.is_of_training ? Key(0, finding.op, place(finding.stack))
                                                               : Key(0, finding.cause, "");
    if (told_.insert(key).second) fresh.push_back(std::move(finding));
  }
  report.findings = std::move(fresh);
}

}  // namespace whynan
