#include "whynan/blame/verdict.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "whynan/blame/alerts.h"
#include "whynan/blame/coverage.h"
#include "whynan/blame/exchanges.h"
#include "whynan/blame/growth.h"
#include "whynan/blame/phrases.h"
#include "whynan/blame/rounding.h"
#include "whynan/blame/story.h"
#include "whynan/blame/symptoms.h"
#include "whynan/blame/user_terms.h"
#include "whynan/lineage/unwritten_memory.h"
#include "whynan/trace/sinks.h"

namespace whynan {
namespace {

constexpr size_t kMaxFindings = 10;

// The first birth at one site that did the site's worst kind of harm.
struct Culprit {
  const std::string* process = nullptr;
  const Journal* journal = nullptr;
  const Birth* birth = nullptr;
  const Sink* first = nullptr;
  const Sink* worst = nullptr;
  Judgement judgement;
};

// A birth as the process that gave it recorded it.
struct Home {
  const std::string* process = nullptr;
  const Journal* journal = nullptr;
  const Birth* birth = nullptr;
  const Sink* departure = nullptr;  // if it was received
};

Home home_of(const Trace& trace, const Birthplace& place) {
  const auto& [process, journal] = *trace.journals.find(place.process);
  return {&process, &journal, &journal.births.at(place.birth), &journal.sinks[place.departure]};
}

Home home_of(const Trace& trace, const Culprit& culprit) {
  const auto place = culprit.journal->born_elsewhere.find(culprit.birth->id);
  if (place == culprit.journal->born_elsewhere.end())
    return {culprit.process, culprit.journal, culprit.birth};
  return home_of(trace, place->second);
}

const Birth* birth_of(const Journal& journal, const Sink& sink) {
  const auto found = journal.births.find(sink.birth);
  return found == journal.births.end() ? nullptr : &found->second;
}

// For a value that reached no sink.
Judgement unused(const Birth& birth) {
  if (birth.kind == BirthKind::kLiteral)
    return {.rule = std::isnan(birth.value) ? "marker" : "mask", .excuse = "a deliberate value"};
  return {.rule = "unused", .excuse = "it reached no result"};
}

// An op whose result did harm by itself has no finite slope there either. That is one fault, not two.
void fold_derivatives(const Journal& journal, std::map<uint32_t, Culprit>& by_site) {
  std::vector<uint32_t> folded;
  for (auto& [forward_site, forward] : by_site) {
    const Site& op = journal.site(forward_site);
    if (op.phase != Phase::kForward || forward.first->through_derivative) continue;
    for (const auto& [site, backward] : by_site) {
      const Site& slope = journal.site(site);
      if (slope.inner_op.empty() || slope.stack != op.stack || slope.op != op.op ||
          backward.birth->step != forward.birth->step ||
          backward.judgement.severity != forward.judgement.severity)
        continue;
      if (sink_rank(backward.worst->kind) > sink_rank(forward.worst->kind)) forward.worst = backward.worst;
      folded.push_back(site);
    }
  }
  for (const uint32_t site : folded) by_site.erase(site);
}

// Adds one process's culprits, and the sites that did no harm.
void try_sinks(const std::string& process, const Journal& journal, const AnalysisOptions& options,
               std::vector<Culprit>& culprits, std::vector<Ignored>& ignored) {
  const Policy policy(journal, options.live);
  std::map<uint32_t, Culprit> by_site;
  std::map<uint32_t, Judgement> excuses;
  // Whatever is born once the weights are ruined follows from that.
  uint64_t ruin = UINT64_MAX;
  for (const Sink& sink : journal.sinks) {
    const Birth* birth = birth_of(journal, sink);
    if (birth == nullptr || sink.sequence < options.since || birth->sequence > ruin) continue;
    const Judgement judgement = policy.judge(sink, *birth);
    if (judgement.severity == Severity::kNone) {
      excuses[birth->site] = judgement;
      continue;
    }
    if (sink.kind == SinkKind::kWeight && !is_finite_garbage(*birth)) ruin = std::min(ruin, sink.sequence);
    Culprit& culprit = by_site[birth->site];
    if (judgement.severity > culprit.judgement.severity) {
      culprit = {&process, &journal, birth, &sink, &sink, judgement};
    } else if (birth == culprit.birth && judgement.severity == culprit.judgement.severity) {
      if (sink_rank(sink.kind) > sink_rank(culprit.worst->kind)) culprit.worst = &sink;
      // A graph may finish its update before its loss, which the gradients do not need.
      if (sink.kind == SinkKind::kLoss && !sink.through_derivative && culprit.first->through_derivative)
        culprit.first = &sink;
    }
  }
  fold_derivatives(journal, by_site);
  std::set<uint32_t> guilty_stacks;  // what else is born there, as in the same op's derivative, is no news
  for (const auto& [site, culprit] : by_site) {
    culprits.push_back(culprit);
    guilty_stacks.insert(journal.site(site).stack);
  }

  std::map<uint32_t, int64_t> counts;
  for (const BirthCount& births : journal.progress.births) counts[births.site] = births.count;
  std::set<uint32_t> listed;
  for (const auto& [id, birth] : journal.births) {
    if (birth.sequence < options.since || birth.sequence > ruin || journal.born_elsewhere.contains(id))
      continue;
    const Site& site = journal.site(birth.site);
    if (by_site.contains(birth.site) ||
        (site.phase == Phase::kBackward && guilty_stacks.contains(site.stack)))
      continue;
    if (!listed.insert(birth.site).second) continue;
    const auto excused = excuses.find(birth.site);
    const Judgement judgement = excused != excuses.end() ? excused->second : unused(birth);
    ignored.push_back({site.op, site.phase, journal.stack_of(birth.site), birth.value,
                       std::max<int64_t>(counts[birth.site], 1), std::string(judgement.excuse),
                       std::string(judgement.rule)});
  }
}

std::optional<Growth> growth_before(Trace& trace, const Home& home) {
  const Birth& birth = *home.birth;
  if (birth.kind != BirthKind::kOverflow || birth.step.value_or(0) == 0) return std::nullopt;
  // An import numbers its sites anew each time that it is read.
  if (trace.replay) return std::nullopt;
  GrowthTracker tracker;
  read_events(trace, *home.process, [&](const Record& record) {
    const auto* event = std::get_if<Event>(&record);
    if (event != nullptr) tracker.add(*event);
    return event == nullptr || event->sequence < birth.sequence;
  });
  const std::optional<Growth> growth = tracker.growth_until(*birth.step);
  return growth ? growth : foretold_growth(*home.journal, *birth.step);
}

// The growth's site is one of the journal at `home`, which may have been read without it.
void add_growth_site(const Trace& trace, const Home& home, Growth& growth, Journal& journal) {
  const Journal whole = unabridged(trace, *home.process);
  constexpr uint32_t kId = UINT32_MAX;
  journal.stacks[kId] = whole.stack_of(growth.site);
  journal.sites[kId] = whole.site(growth.site);
  journal.sites[kId].stack = kId;
  growth.site = kId;
}

// A value from outside may have been born in another of the run's processes, such as a data loader's worker.
// `time` is that of one of its sinks.
std::optional<Culprit> sender_of(const Trace& trace, const Birth& birth, const Journal& receiver,
                                 int64_t time) {
  std::optional<Culprit> sender;
  for (const auto& [process, journal] : trace.journals) {
    // A rank's workers share its clock, and no other process need.
    if (&journal == &receiver || journal.process.rank != receiver.process.rank) continue;
    for (const Sink& sink : journal.sinks) {
      const bool matches = sink.kind == SinkKind::kHandoff && !is_expected(sink) &&
                           sink.elements == element_count(birth.shape) && sink.time <= time &&
                           std::isnan(sink.value) == std::isnan(birth.value);
      if (matches && birth_of(journal, sink) != nullptr && (!sender || sink.time < sender->first->time)) {
        sender = Culprit{&process, &journal, birth_of(journal, sink), &sink, &sink};
      }
    }
  }
  return sender;
}

// By itself, a process takes what it receives for a marker or a mask. The sender knows if it was computed.
void take_intents_from_senders(Trace& trace) {
  for (auto& [process, journal] : trace.journals) {
    for (Sink& sink : journal.sinks) {
      const auto found = journal.births.find(sink.birth);
      if ((sink.intent != Intent::kMarker && sink.intent != Intent::kMask) || found == journal.births.end())
        continue;
      Birth& birth = found->second;
      const SourceFacts& source = journal.stack_of(birth.site).source;
      if (journal.site(birth.site).op != "input" || source.writes_nan || source.writes_infinity) continue;
      const std::optional<Culprit> sender = sender_of(trace, birth, journal, sink.time);
      if (!sender || sender->first->intent == Intent::kMarker || sender->first->intent == Intent::kLoadedNan)
        continue;
      sink.intent = sender->first->intent;
      birth.kind = BirthKind::kExternal;
    }
  }
}

Finding finding_for(Trace& trace, const Culprit& culprit, bool is_root) {
  // An overflow that also arrived somewhere as it is was not absorbed.
  const Sink& sink = culprit.first->kind == SinkKind::kWrongZero ? *culprit.worst : *culprit.first;
  const Home home = home_of(trace, culprit);
  std::optional<Growth> growth = is_root ? growth_before(trace, home) : std::nullopt;
  if (growth) add_growth_site(trace, home, *growth, trace.journals.at(*culprit.process));
  const Case found{*culprit.journal, *culprit.birth, sink, culprit.judgement.reason, growth};
  Finding finding = tell(found, *culprit.worst, culprit.judgement.severity);
  finding.rank = home.journal->process.rank;
  finding.reproducer = reproducer_of(trace, *home.process, *home.birth);
  add_rows(finding);
  if (culprit.birth->kind != BirthKind::kExternal || !culprit.birth->operands.empty()) return finding;
  const std::optional<Culprit> sender =
      sender_of(trace, *culprit.birth, *home.journal,
                (home.departure != nullptr ? home.departure : culprit.first)->time);
  if (!sender) return finding;
  Finding source = tell({*sender->journal, *sender->birth, *sender->first}, *sender->first, finding.severity);
  source.path.back() = {"another process"};
  source.path.insert(source.path.end(), finding.path.begin() + 1, finding.path.end());
  source.harm = finding.harm;
  source.reproducer = finding.reproducer;
  source.step = culprit.first->step;  // a worker has no steps of its own, and its batch may come early
  source.chart_step = chart_step_of(*culprit.journal, source.step);
  source.rows = finding.rows;
  source.dataset_indices = finding.dataset_indices;
  source.inferred = true;
  // The worker saw one sample, and the batch is what the program's author can look at.
  if (const Shape& index = finding.birth.index; !index.empty() && finding.birth.shape != source.birth.shape) {
    source.explanation += index.size() == 2
                              ? fmt::format("; in the batch it is row {}, column {}", index[0], index[1])
                              : "; in the batch it is element " + subscript(index);
    source.birth.shape = finding.birth.shape;
    source.birth.index = index;
    source.birth.count = finding.birth.count;
  }
  return source;
}

// The same op of the same module is one finding, however many lines call the model or ranks run it.
auto place_in_model(const Home& home) {
  const Site& site = home.journal->site(home.birth->site);
  const Stack& stack = home.journal->stack_of(home.birth->site);
  const bool is_rank = home.journal->process.ranks > 0;
  const Frame* own = stack.user_frame();
  const int64_t call = !stack.name.empty() ? 0 : is_rank && own != nullptr ? own->line : site.id;
  return std::tuple(is_rank ? nullptr : home.journal, stack.name, site.op,
                    stack.frames.empty() ? 0 : stack.frames[0].line, call);
}
using PlaceInModel = decltype(place_in_model({}));

// Sinks are in the order of harm within a process. Ranks are ordered by their steps and collectives, and
// other processes by the clock.
void sort_by_first_harm(const Trace& trace, std::vector<Culprit>& culprits) {
  const bool one_process = std::all_of(culprits.begin(), culprits.end(), [&](const Culprit& culprit) {
    return culprit.journal == culprits[0].journal && culprit.journal->born_elsewhere.empty();
  });
  const auto order = [&](const Culprit& culprit) {
    const Home home = home_of(trace, culprit);
    const Sink& sink = home.departure != nullptr ? *home.departure : *culprit.first;
    const bool is_rank = home.journal->process.ranks > 0;
    const auto when = one_process ? std::tuple<int64_t, int64_t, uint64_t>()
                      : is_rank   ? std::tuple(sink.step.value_or(0), sink.exchanges, sink.sequence)
                                  : std::tuple<int64_t, int64_t, uint64_t>(sink.time, 0, 0);
    return std::tuple(culprit.judgement.severity != Severity::kFault, !is_rank, when,
                      home.journal->process.rank, culprit.journal->process.rank, culprit.first);
  };
  std::sort(culprits.begin(), culprits.end(),
            [&](const Culprit& a, const Culprit& b) { return order(a) < order(b); });
}

// Of the ranks that one birth harmed, the one that tells it best.
const Culprit& best_witness(const Trace& trace, const std::vector<const Culprit*>& culprits) {
  const Birth* first = home_of(trace, *culprits[0]).birth;
  const auto merit = [&](const Culprit* culprit) {
    const Home home = home_of(trace, *culprit);
    return std::tuple(home.birth != first, culprit->judgement.severity != Severity::kFault,
                      culprit->first->through_derivative, home.departure != nullptr);
  };
  return **std::min_element(culprits.begin(), culprits.end(),
                            [&](auto* a, auto* b) { return merit(a) < merit(b); });
}

void add_ranks(const Trace& trace, const std::vector<const Culprit*>& culprits, Finding& finding) {
  const Home first = home_of(trace, *culprits[0]);
  const auto is_twin = [&, place = place_in_model(first)](const Home& home) {
    return home.birth->step == first.birth->step && place_in_model(home) == place;
  };
  std::set<int64_t> born{finding.rank};
  for (const Culprit* culprit : culprits) {
    if (const Home home = home_of(trace, *culprit); is_twin(home)) born.insert(home.journal->process.rank);
  }
  finding.ranks.assign(born.begin(), born.end());

  std::set<int64_t> reached;
  Home earliest;
  for (const auto& [process, journal] : trace.journals) {
    for (const auto& [id, place] : journal.born_elsewhere) {
      const Home home = home_of(trace, place);
      if (born.contains(journal.process.rank) || !is_twin(home)) continue;
      reached.insert(journal.process.rank);
      if (earliest.departure == nullptr || home.departure->exchanges < earliest.departure->exchanges)
        earliest = home;
    }
  }
  if (reached.empty()) return;
  const uint32_t site = earliest.departure->site;
  finding.spread = {stop_at(earliest.journal->stack_of(site), earliest.journal->site(site).op),
                    {reached.begin(), reached.end()}};
}

// Every rank repeats the harmless sources of the others.
void merge_ignored(std::vector<Ignored>& ignored) {
  std::map<std::tuple<std::string, Phase, std::string, std::string, std::string>, size_t> places;
  std::vector<Ignored> merged;
  for (Ignored& source : ignored) {
    const auto [known, is_new] = places.try_emplace(
        {source.op, source.phase, source.stack.name, place(source.stack), source.reason}, merged.size());
    if (is_new) {
      merged.push_back(std::move(source));
    } else {
      merged[known->second].count += source.count;
    }
  }
  ignored = std::move(merged);
}

// A value may do its harm only on other ranks.
void drop_the_guilty(Report& report) {
  for (const Finding& finding : report.findings) {
    std::erase_if(report.ignored, [&](const Ignored& source) {
      return source.op == finding.op && source.phase == finding.phase &&
             source.stack.name == finding.stack.name && place(source.stack) == place(finding.stack);
    });
  }
}

}  // namespace

Report analyse(Trace& trace, const AnalysisOptions& options) {
  Report report{.ranks = call_roll(trace), .trace = trace.folder.string()};
  join_exchanges(trace, report.ranks.missing.empty() && trace.damage.empty());
  take_intents_from_senders(trace);
  std::vector<Culprit> culprits;
  for (const auto& [process, journal] : trace.journals) {
    try_sinks(process, journal, options, culprits, report.ignored);
    if (report.ranks.count > 1) merge_ignored(report.ignored);
  }

  sort_by_first_harm(trace, culprits);
  std::map<PlaceInModel, size_t> places;
  std::vector<std::vector<const Culprit*>> groups;
  for (const Culprit& culprit : culprits) {
    const size_t group =
        places.try_emplace(place_in_model(home_of(trace, culprit)), groups.size()).first->second;
    if (group == groups.size()) groups.emplace_back();
    groups[group].push_back(&culprit);
  }
  groups.resize(std::min(groups.size(), kMaxFindings));
  for (const std::vector<const Culprit*>& group : groups) {
    report.findings.push_back(
        finding_for(trace, best_witness(trace, group), report.findings.empty() && !options.live));
    add_ranks(trace, group, report.findings.back());
  }

  if (report.ranks.count > 1) drop_the_guilty(report);
  add_alerts(trace, options.since, report.findings);
  add_roundings(trace, options.since, report);
  add_symptoms(trace, options, report.findings);
  add_coverage(trace, options, report);
  const Severity worst = report.findings.empty() ? Severity::kNone : report.findings.front().severity;
  const bool is_blind =
      std::any_of(report.unwatched.begin(), report.unwatched.end(), [](const Gap& gap) { return gap.whole; });
  report.verdict = worst == Severity::kFault     ? Verdict::kFault
                   : is_blind                    ? Verdict::kUnchecked
                   : worst == Severity::kWarning ? Verdict::kWarning
                                                 : Verdict::kHealthy;
  return report;
}

std::vector<Finding> settled_faults(Journal journal, uint64_t settled) {
  const bool trains = journal.progress.trains;
  // No test can come between a loss and the update that it has spoilt.
  for (const Sink& sink : journal.sinks) {
    if (sink.kind == SinkKind::kWeight && may_be_harm(sink)) settled = std::max(settled, sink.sequence);
  }
  // With no optimizer, a bad loss may be a trial that is rejected many passes later.
  if (!journal.progress.has_optimizer && !Conduct(journal, true).has_harmed_state)
    std::erase_if(journal.sinks, [](const Sink& sink) { return sink.kind == SinkKind::kLoss; });
  // A later test can only excuse, and nothing excuses harm to the state.
  std::erase_if(journal.sinks, [&](const Sink& sink) {
    const bool is_final = sink.kind == SinkKind::kTest || sink.kind == SinkKind::kFiltered ||
                          sink.kind == SinkKind::kWeight || sink.kind == SinkKind::kOptimizerState ||
                          sink.kind == SinkKind::kBuffer;
    return sink.sequence > settled && !is_final && (trains || sink.kind == SinkKind::kLoss);
  });
  journal.roundings.clear();  // a NaN may yet come, and explain the error
  journal.symptoms.clear();
  Trace trace;
  trace.journals[""] = std::move(journal);
  std::vector<Finding> findings = analyse(trace, {.live = true}).findings;
  // A received value is for the rank of its birth to tell of.
  std::erase_if(findings, [](const Finding& finding) {
    return finding.severity != Severity::kFault || finding.birth.kind == BirthKind::kReceived;
  });
  return findings;
}

}  // namespace whynan
