#include "whynan/analysis/verdict.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "whynan/analysis/growth.h"
#include "whynan/analysis/story.h"

namespace whynan {
namespace {

constexpr size_t kMostFindings = 10;

// The first birth at one site that did the site's gravest kind of harm.
struct Culprit {
  const std::string* process = nullptr;
  const Journal* journal = nullptr;
  const Birth* birth = nullptr;
  const Sink* first = nullptr;
  const Sink* worst = nullptr;
  Judgement judgement;
};

const Birth* birth_of(const Journal& journal, const Sink& sink) {
  const auto found = journal.births.find(sink.birth);
  return found == journal.births.end() ? nullptr : &found->second;
}

std::string why_harmless(const Birth& birth, std::optional<Circumstance> circumstance) {
  if (circumstance == Circumstance::kPardoned) return "the loss scaler skipped the step";
  if (circumstance == Circumstance::kHandled) return "the program leaves it out";
  return birth.kind == BirthKind::kLiteral ? "a deliberate value" : "it did no harm";
}

// Adds one process's culprits, and the sites that did no harm.
void try_sinks(const std::string& process, const Journal& journal, const AnalysisOptions& options,
               std::vector<Culprit>& culprits, std::vector<Ignored>& ignored) {
  const Judge judge(journal, options.live);
  std::map<uint32_t, Culprit> by_site;
  std::map<uint32_t, Circumstance> excuses;
  // Whatever is born once the weights are ruined follows from that.
  uint64_t ruin = UINT64_MAX;
  for (const Sink& sink : journal.sinks) {
    const Birth* birth = birth_of(journal, sink);
    if (birth == nullptr || sink.sequence < options.since || birth->sequence > ruin) continue;
    const Judgement judgement = judge.weigh(sink, *birth);
    if (judgement.severity == Severity::kNone) {
      excuses[birth->site] = judgement.circumstance;
      continue;
    }
    if (sink.kind == SinkKind::kWeight) ruin = std::min(ruin, sink.sequence);
    Culprit& culprit = by_site[birth->site];
    if (judgement.severity > culprit.judgement.severity) {
      culprit = {&process, &journal, birth, &sink, &sink, judgement};
    } else if (birth == culprit.birth && judgement.severity == culprit.judgement.severity) {
      if (gravity(sink.kind) > gravity(culprit.worst->kind)) culprit.worst = &sink;
      // A graph may finish its update before its loss, which the gradients do not need.
      if (sink.kind == SinkKind::kLoss && !sink.through_derivative && culprit.first->through_derivative)
        culprit.first = &sink;
    }
  }
  std::set<uint32_t> guilty_stacks;  // what else is born there, as in the same op's derivative, is no news
  for (const auto& [site, culprit] : by_site) {
    culprits.push_back(culprit);
    guilty_stacks.insert(journal.site(site).stack);
  }

  std::map<uint32_t, int64_t> counts;
  for (const BirthCount& births : journal.progress.births) counts[births.site] = births.count;
  std::set<uint32_t> listed;
  for (const auto& [id, birth] : journal.births) {
    if (birth.sequence < options.since || birth.sequence > ruin) continue;
    const Site& site = journal.site(birth.site);
    if (by_site.contains(birth.site) ||
        (site.phase == Phase::kBackward && guilty_stacks.contains(site.stack)))
      continue;
    if (!listed.insert(birth.site).second) continue;
    const auto excuse = excuses.find(birth.site);
    ignored.push_back(
        {site.op, site.phase, journal.stack_of(birth.site), birth.value,
         std::max<int64_t>(counts[birth.site], 1),
         why_harmless(birth, excuse == excuses.end() ? std::nullopt : std::optional(excuse->second))});
  }
}

std::optional<Growth> growth_before(Trace& trace, const Culprit& culprit) {
  const Birth& birth = *culprit.birth;
  if (birth.kind != BirthKind::kOverflow || birth.step.value_or(0) == 0) return std::nullopt;
  // An import numbers its sites anew each time that it is read.
  if (trace.replay) return std::nullopt;
  GrowthTracker tracker;
  read_events(trace, *culprit.process, [&](const Record& record) {
    const auto* event = std::get_if<Event>(&record);
    if (event != nullptr) tracker.add(*event);
    return event == nullptr || event->sequence < birth.sequence;
  });
  return tracker.growth_until(*birth.step);
}

// A value from outside may have been born in another of the run's processes, such as a data loader's worker.
std::optional<Culprit> sender_of(const Trace& trace, const Culprit& culprit) {
  if (culprit.birth->kind != BirthKind::kExternal || !culprit.birth->operands.empty()) return std::nullopt;
  std::optional<Culprit> sender;
  for (const auto& [process, journal] : trace.journals) {
    for (const Sink& sink : journal.sinks) {
      const bool matches = sink.kind == SinkKind::kHandoff && &journal != culprit.journal &&
                           sink.elements == element_count(culprit.birth->shape) &&
                           sink.time <= culprit.first->time &&
                           std::isnan(sink.value) == std::isnan(culprit.birth->value);
      if (matches && birth_of(journal, sink) != nullptr && (!sender || sink.time < sender->first->time)) {
        sender = Culprit{&process, &journal, birth_of(journal, sink), &sink, &sink};
      }
    }
  }
  return sender;
}

Finding finding_for(Trace& trace, const Culprit& culprit, bool is_root) {
  // An overflow that also arrived somewhere as it is was not absorbed.
  const Sink& sink = culprit.first->kind == SinkKind::kWrongZero ? *culprit.worst : *culprit.first;
  const Case found{*culprit.journal, *culprit.birth, sink, culprit.judgement.circumstance,
                   is_root ? growth_before(trace, culprit) : std::nullopt};
  Finding finding = tell(found, *culprit.worst, culprit.judgement.severity);
  const std::optional<Culprit> sender = sender_of(trace, culprit);
  if (!sender) return finding;
  Finding source = tell({*sender->journal, *sender->birth, *sender->first}, *sender->first, finding.severity);
  source.path.back() = {"another process"};
  source.path.insert(source.path.end(), finding.path.begin() + 1, finding.path.end());
  source.harm = finding.harm;
  source.step = finding.step;  // a worker has no steps of its own
  source.inferred = true;
  return source;
}

// The same op of the same module is one finding, however many lines call the model.
auto place_in_model(const Culprit& culprit) {
  const Site& site = culprit.journal->site(culprit.birth->site);
  const Stack& stack = culprit.journal->stack_of(culprit.birth->site);
  const int64_t line = stack.frames.empty() ? 0 : stack.frames.front().line;
  return std::tuple(culprit.journal, stack.name, site.op, line, stack.name.empty() ? site.id : 0);
}

void add_gap(std::vector<Gap>& gaps, const Gap& gap) {
  const auto same =
      std::find_if(gaps.begin(), gaps.end(), [&](const Gap& known) { return known.what == gap.what; });
  if (same == gaps.end()) {
    gaps.push_back(gap);
  } else {
    same->count += gap.count;
  }
}

void add_coverage(const Trace& trace, Report& report) {
  for (const auto& [key, journal] : trace.journals) {
    const Progress& progress = journal.progress;
    report.ops += progress.ops;
    report.steps = std::max(report.steps, progress.steps);
    report.has_ranks = report.has_ranks || journal.process.rank != 0;
    for (const Gap& gap : progress.gaps) add_gap(report.unwatched, gap);
    if (progress.lost_events > 0)
      add_gap(report.unwatched, {"events that were checked but not stored", progress.lost_events});
    // Pools end their forked workers by signal as a matter of course.
    if (!progress.finished && !journal.process.forked) {
      report.cut_short = fmt::format("process {} did not finish", journal.process.pid);
    }
  }
  for (const Gap& gap : trace.damage) add_gap(report.unwatched, gap);
  if (report.ops == 0 && !trace.replay)
    report.unwatched.push_back({"the whole program: no op of a supported framework was seen", 1, true});
  if (!trace.run) return;
  report.program_status = trace.run->exit_status;
  if (!trace.run->exit_status) report.cut_short = "it was killed, or is still going";
  if (trace.run->signal != 0) {
    report.cut_short = fmt::format("the program ended on signal {} ({})", trace.run->signal,
                                   strsignal(static_cast<int>(trace.run->signal)));
  }
}

}  // namespace

Report analyse(Trace& trace, const AnalysisOptions& options) {
  Report report;
  report.trace = trace.folder.string();
  std::vector<Culprit> culprits;
  for (const auto& [process, journal] : trace.journals)
    try_sinks(process, journal, options, culprits, report.ignored);

  // Sinks are in the order of harm within a process; between processes only the clock can tell.
  const bool one_process = std::all_of(culprits.begin(), culprits.end(), [&](const Culprit& culprit) {
    return culprit.journal == culprits[0].journal;
  });
  const auto order = [&](const Culprit& culprit) {
    return std::tuple(culprit.judgement.severity != Severity::kFault, one_process ? 0 : culprit.first->time,
                      culprit.first);
  };
  std::sort(culprits.begin(), culprits.end(),
            [&](const Culprit& a, const Culprit& b) { return order(a) < order(b); });
  std::set<decltype(place_in_model(Culprit{}))> told;
  for (const Culprit& culprit : culprits) {
    if (told.size() == kMostFindings) break;
    if (!told.insert(place_in_model(culprit)).second) continue;
    report.findings.push_back(finding_for(trace, culprit, report.findings.empty() && !options.live));
  }

  add_coverage(trace, report);
  const Severity gravest = report.findings.empty() ? Severity::kNone : report.findings.front().severity;
  const bool is_blind =
      std::any_of(report.unwatched.begin(), report.unwatched.end(), [](const Gap& gap) { return gap.whole; });
  report.verdict = gravest == Severity::kFault     ? Verdict::kFault
                   : is_blind                      ? Verdict::kUnchecked
                   : gravest == Severity::kWarning ? Verdict::kWarning
                                                   : Verdict::kHealthy;
  return report;
}

}  // namespace whynan
