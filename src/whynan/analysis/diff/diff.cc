#include "whynan/analysis/diff/diff.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "whynan/analysis/diff/story.h"
#include "whynan/analysis/tensor_table.h"
#include "whynan/blame/coverage.h"
#include "whynan/blame/phrases.h"
#include "whynan/trace/run_folder.h"

namespace whynan {
namespace {

using namespace diff;
using fmt::format;

constexpr size_t kMaxPartings = 8;
constexpr size_t kMaxRows = 2000;
constexpr std::array kRuns = {'A', 'B'};

// By rank, and then the main processes before their workers, each in the order in which they began.
using Roster = std::map<std::pair<int64_t, bool>, std::vector<std::string>>;

Roster roster_of(const Trace& trace) {
  Roster roster;
  // A fork does the main job if it has joined a distributed one, or if its parent ran no op.
  const bool has_parent = std::any_of(trace.journals.begin(), trace.journals.end(), [](const auto& entry) {
    return !entry.second.process.forked && entry.second.progress.ops > 0;
  });
  for (const auto& [key, journal] : trace.journals) {
    const Process& process = journal.process;
    if (journal.progress.ops > 0 || trace.replay)
      roster[{process.rank, process.forked && process.ranks == 0 && has_parent}].push_back(key);
  }
  for (auto& [place, keys] : roster) {
    std::sort(keys.begin(), keys.end(), [&](const std::string& a, const std::string& b) {
      return trace.journals.at(a).process.pid < trace.journals.at(b).process.pid;
    });
  }
  return roster;
}

std::filesystem::path segment_of(const Trace& trace, const std::string& process, int number) {
  const auto home = trace.homes.find(process);
  return segment_path(home != trace.homes.end() ? home->second : trace.folder, process, number);
}

bool lacks_beginning(const Trace& trace, const std::string& process) {
  std::error_code error;
  // Thinning merges segments, and marks its own holes.
  if (trace.replay || trace.journals.at(process).progress.thinned_events > 0) return false;
  return !std::filesystem::exists(segment_of(trace, process, 0), error);
}

// Once its events have been read.
bool lacks_segments(const Trace& trace, const std::string& process) {
  if (trace.replay || trace.journals.at(process).progress.thinned_events > 0) return false;
  int number = 0;
  for (const auto& [folder, files] : trace.segments) {
    for (const std::filesystem::path& file : files) {
      if (file.filename().string().starts_with(process + ".") && file != segment_of(trace, process, number++))
        return true;
    }
  }
  return lacks_beginning(trace, process);
}

bool scale_alike(const Journal& a, const Journal& b) {
  const auto first = [](const Journal& one) {
    return one.loss_scales.empty() ? 1 : one.loss_scales[0].scale;
  };
  return first(a) == first(b);
}

class Differ {
 public:
  Differ(Trace& a, Trace& b, const DiffTolerance& tolerance) : traces_{&a, &b}, tolerance_(tolerance) {}

  Report run() {
    report_.subject = Subject::kDiff;
    report_.trace = format("A is {}, B is {}", traces_[0]->folder.string(), traces_[1]->folder.string());
    std::array rosters{roster_of(*traces_[0]), roster_of(*traces_[1])};
    for (const auto& [place, keys] : rosters[1]) rosters[0].try_emplace(place);
    for (const auto& [place, keys] : rosters[0]) {
      const std::vector<std::string>& others = rosters[1][place];
      const Worker worker{place.first, place.second, place.second && keys.size() > 1};
      for (size_t index = 0; index < std::min(keys.size(), others.size()); ++index)
        compare(keys[index], others[index], worker);
      if (keys.size() == others.size()) continue;
      report_.unwatched.push_back(
          {format("{}processes of rank {} that only {} has", place.second ? "forked " : "", place.first,
                  kRuns[keys.size() < others.size() ? 1 : 0]),
           std::abs(std::ssize(keys) - std::ssize(others)), !place.second});
    }
    for (const size_t side : {0, 1}) add_gaps(side);
    add_findings();
    add_rows();
    conclude();
    return std::move(report_);
  }

 private:
  struct Worker {
    int64_t rank = 0;
    bool is_forked = false;
    bool is_pooled = false;
  };

  struct Ranked {
    // A worker's data comes before the step that takes it, and what a rank sends before its arrival.
    std::tuple<bool, int64_t, int, int64_t> order;
    Finding finding;
    bool is_pooled = false;
  };

  void compare(const std::string& one, const std::string& other, const Worker& worker) {
    Side a{*traces_[0], one};
    Side b{*traces_[1], other};
    const Journal& journal = b.trace.journals.at(other);
    const FlowOptions options{tolerance_, lacks_beginning(a.trace, one) || lacks_beginning(b.trace, other),
                              !scale_alike(a.trace.journals.at(one), journal)};
    const Comparison comparison = compare_processes(a, b, options);
    if (options.skips_gradients)
      report_.unwatched.push_back({"the gradients, since the loss scales differ", 1});
    for (const Side* side : {&a, &b}) {
      if (lacks_segments(side->trace, side->process))
        side->trace.damage.push_back({"some segments of its events are missing", 1});
    }
    const int64_t whole_until = std::min(a.first_hole.value_or(INT64_MAX), b.first_hole.value_or(INT64_MAX));
    add_partings(comparison, worker, whole_until);
    if (!worker.is_pooled) add_warnings(comparison, worker);
    for (const auto& [spot, site] : comparison.sites) add_row(*spot, site);
    trim_rows();
    total_.pairs += comparison.pairs;
    total_.compared += comparison.compared;
    total_.hashed += comparison.hashed;
    total_.blurred += comparison.blurred;
    total_.coarsest = coarser(total_.coarsest, comparison.coarsest);
    for (const size_t side : {0, 1}) {
      if (total_.alone[side] == 0 && comparison.first_alone[side])
        first_alone_[side] = named(*comparison.first_alone[side]);
      total_.alone[side] += comparison.alone[side];
    }
    if (first_inexact_.empty() && comparison.first_inexact)
      first_inexact_ = named(comparison.first_inexact->ops[1]);
  }

  void add(Finding finding, const Worker& worker, int64_t position) {
    finding.rank = worker.rank;
    const int kind = worker.is_forked ? 0 : finding.cause == kReceivedCause ? 2 : 1;
    const std::tuple order(finding.severity != Severity::kFault, finding.step.value_or(0), kind, position);
    ranked_.push_back({order, std::move(finding), worker.is_pooled});
  }

  void add_partings(const Comparison& comparison, const Worker& worker, int64_t whole_until) {
    const auto& all = comparison.partings;
    const bool any_is_awake =
        std::any_of(all.begin(), all.end(), [](const auto& one) { return !one->is_dormant; });
    std::string unused_draw;
    for (const auto& parting : all) {
      if (parting->is_dormant && parting->was_overwritten) continue;
      if (parting->is_dormant && any_is_awake) {
        if (unused_draw.empty()) unused_draw = named(parting->ops[1]);
        continue;
      }
      Finding finding = tell(*parting);
      if (parting->is_dormant && !parting->was_read) finding.severity = Severity::kWarning;
      // Its numbers may have left the runtime and come back, as the indices of a shuffle do.
      if (!unused_draw.empty() && finding.cause.starts_with("different-"))
        finding.explanation += format("; before that, {} drew other numbers", unused_draw);
      if (finding.step > whole_until) allow_for_thinning(comparison, whole_until, finding);
      add(std::move(finding), worker, parting->ops[1].position);
    }
  }

  static void allow_for_thinning(const Comparison& comparison, int64_t whole_until, Finding& finding) {
    finding.inferred = true;
    finding.explanation += format(
        "; steps after {} were thinned, so the runs may have parted earlier, and elsewhere", whole_until);
    finding.fix = "record both runs with a larger --max-trace-size, or for fewer steps";
    // Rounding grows from step to step, and could not be followed through those.
    if (comparison.first_inexact && comparison.first_inexact->ops[1].event.step < finding.step)
      finding.severity = Severity::kWarning;
  }

  void add_warnings(const Comparison& comparison, const Worker& worker) {
    const auto warn = [&](const RanOp& op, const char* cause, std::string harm, std::string why,
                          const char* fix) {
      Finding finding = finding_at(op);
      finding.severity = Severity::kWarning;
      finding.cause = cause;
      finding.harm = std::move(harm);
      finding.explanation = std::move(why);
      finding.fix = fix;
      add(std::move(finding), worker, op.position);
    };
    const auto& first = comparison.first_inexact;
    if (first && first->distance.kind == Distance::kReordered && comparison.partings.empty()) {
      warn(
          first->ops[1], "different-order", "the statistics agree, and the contents do not",
          format("both have {}, but the hashes differ: by order, or by rounding", describe(first->values[1])),
          "look for a transposed or permuted input, or another number of threads");
    }
    const bool has_cause = std::any_of(comparison.partings.begin(), comparison.partings.end(),
                                       [](const auto& one) { return !one->is_dormant; });
    if (const auto& last = comparison.last_loss ? comparison.last_loss : comparison.last_result;
        last && !has_cause) {
      warn(last->ops[1], "drifted-apart",
           format("the {} end far apart", comparison.last_loss ? "losses" : "results"),
           format("A has {}, and B has {}, though no single op differs by more than rounding allows",
                  describe(last->values[0]), describe(last->values[1])),
           "keep the weights, the optimizer's state and long sums in float32; --rtol shows where the runs "
           "first differ by that much");
    }
    for (const size_t side : {0, 1}) {
      if (comparison.pairs == 0) continue;
      if (comparison.trailing[side] > 0) {
        warn(*comparison.first_trailing[side], "different-length",
             format("{} goes on where {} ends", kRuns[side], kRuns[1 - side]),
             format("the last {} of {} could not be compared", counted(comparison.trailing[side], "op"),
                    kRuns[side]),
             "run both for the same number of steps");
      } else if (comparison.alone[side] > comparison.pairs) {
        warn(*comparison.first_alone[side], "unaligned",
             format("most ops of {} have no counterpart", kRuns[side]),
             format("{} ran in {} alone, and this is the first", counted(comparison.alone[side], "op"),
                    kRuns[side]),
             "compare two runs of the same program");
      }
    }
  }

  void add_gaps(size_t side) {
    Trace& trace = *traces_[side];
    for (Gap& gap : trace.damage) gap.whole = true;
    Report own{.ranks = call_roll(trace)};
    add_coverage(trace, {.has_all_machines = true}, own);
    const bool has_lost = std::any_of(trace.journals.begin(), trace.journals.end(), [](const auto& entry) {
      return entry.second.progress.lost_events > 0;
    });
    for (const Gap& gap : own.unwatched)
      report_.unwatched.push_back(
          {format("in {}, {}", kRuns[side], gap.what), gap.count, gap.whole || has_lost});
    if (own.thinned_events > 0)
      report_.unwatched.push_back(
          {format("in {}, events that were thinned", kRuns[side]), own.thinned_events, true});
    report_.is_running = report_.is_running || own.is_running;
    if (!own.cut_short.empty())
      report_.cut_short +=
          format("{}in {}, {}", report_.cut_short.empty() ? "" : "; ", kRuns[side], own.cut_short);
    report_.steps = side == 0 ? own.steps : std::min(report_.steps, own.steps);
    report_.has_ranks = report_.has_ranks || own.has_ranks;
  }

  void add_findings() {
    // A pool gives its tasks to whichever worker is free, so its workers may differ while the runs do not.
    const bool main_differs = std::any_of(ranked_.begin(), ranked_.end(), [](const Ranked& one) {
      return !one.is_pooled && one.finding.severity == Severity::kFault;
    });
    for (Ranked& one : ranked_) {
      if (!one.is_pooled || main_differs) continue;
      one.finding.severity = Severity::kWarning;
      std::get<0>(one.order) = true;
    }
    std::stable_sort(ranked_.begin(), ranked_.end(),
                     [](const Ranked& a, const Ranked& b) { return a.order < b.order; });
    std::set<std::string> told;
    for (Ranked& one : ranked_) {
      const Finding& finding = one.finding;
      if (told.size() < kMaxPartings && told.insert(finding.cause + place(finding.stack)).second)
        report_.findings.push_back(std::move(one.finding));
    }
  }

  void add_row(const Spot& spot, const SiteTally& site) {
    if (site.distance.kind == Distance::kUnknown) return;
    const Frame* own = spot.stack.user_frame();
    TensorRow row{.file = own != nullptr ? format("{}:{}", own->file, own->line) : "",
                  .name = spot.stack.name,
                  .op = spot.site.phase == Phase::kBackward ? "backward of " + spot.site.op : spot.site.op,
                  .type = std::string(info(site.worst.dtype).name),
                  .shape = site.worst.shape,
                  .step = site.step,
                  .health = site.worst.health};
    if (site.distance.kind < Distance::kShape)
      row.difference = {site.distance.absolute, site.distance.relative};
    if (site.parts || site.follows) {
      row.severity = site.parts ? Severity::kFault : Severity::kWarning;
      row.note = site.parts ? "a difference shows here first" : "it differs, after its inputs did";
    }
    rows_.emplace_back(site.position, std::move(row));
  }

  void trim_rows() {
    const auto order = [](const auto& entry) {
      return std::pair(-static_cast<int>(entry.second.severity), entry.first);
    };
    std::stable_sort(rows_.begin(), rows_.end(),
                     [&](const auto& a, const auto& b) { return order(a) < order(b); });
    rows_.resize(std::min(rows_.size(), kMaxRows));
  }

  void add_rows() {
    auto table = std::make_shared<TensorTable>();
    for (auto& [position, row] : rows_) table->rows.push_back(std::move(row));
    report_.tensors = std::move(table);
  }

  [[nodiscard]] std::string summary() const {
    if (total_.pairs == 0) return "no op of one run has a counterpart in the other";
    if (total_.compared == 0) return "the ops that both runs have hold no values to compare";
    std::vector<std::string> parts{counted(total_.compared, "op") + " compared"};
    if (report_.steps > 0) parts[0] += " in " + counted(report_.steps, "step");
    if (total_.hashed == total_.compared) {
      parts[0] += ", by content hash";
    } else if (total_.hashed > 0) {
      parts[0] += format(", {} of them only by summaries", grouped(total_.compared - total_.hashed));
    } else {
      parts.emplace_back("only summaries were compared, not contents (--level full adds hashes)");
    }
    if (!first_inexact_.empty()) {
      parts.push_back(format("differences within {} begin with {}",
                             tolerance_.relative || total_.coarsest == DType::kUnknown
                                 ? "the tolerance"
                                 : format("{} rounding", info(total_.coarsest).name),
                             first_inexact_));
    }
    if (total_.blurred > 0)
      parts.push_back(format("in {}, rounding could hide any difference", counted(total_.blurred, "op")));
    for (const size_t side : {0, 1}) {
      if (total_.alone[side] > 0)
        parts.push_back(format("{} only in {}, from {}", counted(total_.alone[side], "op"), kRuns[side],
                               first_alone_[side]));
    }
    return format("{}", fmt::join(parts, "; "));
  }

  void conclude() {
    report_.ops = total_.compared;
    report_.summary = summary();
    const bool is_partial =
        total_.compared == 0 || std::any_of(report_.unwatched.begin(), report_.unwatched.end(),
                                            [](const Gap& gap) { return gap.whole; });
    if (!report_.findings.empty() && report_.findings[0].severity == Severity::kFault) {
      report_.verdict = Verdict::kFault;
    } else if (is_partial) {
      report_.verdict = Verdict::kUnchecked;
    } else {
      report_.verdict = report_.findings.empty() ? Verdict::kHealthy : Verdict::kWarning;
    }
  }

  std::array<Trace*, 2> traces_;
  DiffTolerance tolerance_;
  Report report_;
  Comparison total_;  // only its counts
  std::array<std::string, 2> first_alone_;
  std::string first_inexact_;
  std::vector<Ranked> ranked_;
  std::vector<std::pair<int64_t, TensorRow>> rows_;
};

}  // namespace

Report diff_traces(Trace& a, Trace& b, const DiffTolerance& tolerance) {
  return Differ(a, b, tolerance).run();
}

}  // namespace whynan
