#include "whynan/post_mortem/post_mortem.h"

#include <fmt/core.h>

#include <unordered_map>

#include "whynan/blame/phrases.h"
#include "whynan/formats/import/import.h"
#include "whynan/post_mortem/drift.h"
#include "whynan/post_mortem/log_story.h"
#include "whynan/post_mortem/optimizer_names.h"
#include "whynan/scan/ledger.h"
#include "whynan/trace/run_folder.h"

namespace whynan::post_mortem {
namespace {

using fmt::format;

// Naming a state reads weights again.
constexpr int kMaxDriftedStates = 3;

std::string short_name(const Saved& saved) { return fs::path(saved.summary.path).filename(); }

std::string how_to_resume(const Saved& saved) {
  const auto has = [&](std::string_view name) {
    std::error_code missing;
    return fs::exists(saved.files->path / name, missing);
  };
  const auto is_lightnings = [](const TensorRow* row) { return row->name.starts_with("optimizer_states."); };
  const std::string& path = saved.summary.path;
  if (has(kTrainerState)) return format("resume with trainer.train(resume_from_checkpoint=\"{}\")", path);
  if (has("random_states_0.pkl")) return format("resume with accelerator.load_state(\"{}\")", path);
  if (std::ranges::any_of(saved.rows, is_lightnings))
    return format("resume with trainer.fit(model, ckpt_path=\"{}\")", path);
  return "resume from " + path;
}

// The story of one run. Its findings are its own, and the scan's are left as they are.
class Inquiry {
 public:
  Inquiry(std::span<const Saved> saved, LogStory logs) : logs(std::move(logs)), saved_(saved) {
    const auto bad =
        std::ranges::find_if(saved, [](const Saved& one) { return one.summary.bad_tensors > 0; });
    for (const Saved& one : std::span(saved.begin(), bad)) {
      if (one.is_numbered() && one.summary.state == SavedCheckpoint::kFinite) finite_.push_back(&one);
    }
    for (const Saved& one : saved) {
      if (one.summary.tensors > 0 || !one.summary.trouble.empty()) story.checkpoints.push_back(one.summary);
    }
    good_ = finite_.size();
    if (bad != saved.end()) {
      blame_non_finite(*bad);
    } else if (!blame_logs() && !blame_growth()) {
      blame_new_warning();
    }
    conclude();
  }

  LogStory logs;
  PostMortem story;
  std::vector<Finding> findings;
  const Finding* source = nullptr;  // of the scan, from which the first of those was made
  Verdict verdict = Verdict::kHealthy;

 private:
  [[nodiscard]] std::string name_of(const Saved& saved, const std::string& key) const {
    return OptimizerNames(finite_).name_of(saved, key);
  }

  void blame_non_finite(const Saved& bad) {
    // A weight says more than its optimizer's state, or than a score that a callback keeps.
    const auto rank_of = [](const TensorRow* row) {
      if (row->severity != Severity::kFault) return 3;
      return row->name.starts_with("callbacks.") ? 2 : is_optimizer_state(row->file, row->name) ? 1 : 0;
    };
    const TensorRow& row = **std::ranges::min_element(bad.rows, {}, rank_of);
    source = *std::ranges::find_if(bad.findings, [&](const Finding* finding) {
      return finding->stack.name == row.name && finding->stack.frames[0].file == row.file;
    });
    Finding finding = *source;
    const std::string name = name_of(bad, row.name);
    finding.harm = format("{} is the first bad checkpoint: {} holds {}", short_name(bad), name,
                          row.health.has_nan ? "NaN" : number(finding.birth.value));
    if (bad.summary.bad_tensors > 1) {
      finding.explanation += format("; {} of its {} are bad", grouped(bad.summary.bad_tensors),
                                    counted(bad.summary.tensors, "tensor"));
    }
    if (rank_of(&row) == 1 && bad.summary.trouble.empty()) finding.explanation += "; no weight is bad yet";
    add(std::move(finding), &bad);
    if (logs.finding) findings.push_back(*logs.finding);
  }

  bool blame_logs() {
    if (!logs.finding) return false;
    // With no steps to go by, no checkpoint is known to be from before the trouble, or from after it.
    const int64_t step = logs.finding->step.value_or(0);
    good_ = count_before(step);
    const bool lasts = std::ranges::any_of(logs.events, [&](const LoggedEvent& event) {
      return event.lasts && event.text == logs.finding->explanation;
    });
    const bool has_bad = lasts && good_ < finite_.size() && finite_[good_]->summary.step;
    add(*logs.finding, has_bad ? finite_[good_] : nullptr);
    drift_end_ = good_ + (has_bad ? 1 : 0);
    return true;
  }

  bool blame_growth() {
    const std::vector<Grown> drifted = find_drift(finite_);
    const auto when = [](const Grown& grown) { return grown.ruined.value_or(SIZE_MAX); };
    const auto first = std::ranges::min_element(drifted, {}, when);
    if (first == drifted.end() || !first->ruined) return false;
    good_ = *first->ruined;
    const TensorRow& row = *first->row;
    add({.severity = Severity::kWarning,
         .cause = "divergence",
         .op = "load",
         .phase = Phase::kInput,
         .stack = {.frames = {{.file = row.file}}, .name = row.name, .role = Role::kLoading},
         .harm = format("{} had blown up by {}", row.name, short_name(*finite_[good_])),
         .explanation = format("its largest magnitude went from {} in {} to {} in {}", number(first->from),
                               short_name(*finite_[first->first]), number(row.health.largest),
                               short_name(*finite_.back())),
         .birth = {.kind = BirthKind::kExternal, .detail = BirthDetail::kFlag}},
        finite_[good_]);
    drift_end_ = good_ + 1;
    return true;
  }

  // A warning that the first checkpoint had too is how the model was made, and one that has gone did no harm.
  void blame_new_warning() {
    if (saved_.empty()) return;
    const Saved& last = finite_.empty() ? saved_.back() : *finite_.back();
    for (const Finding* warning : last.findings) {
      const auto has_it = [&](const Saved* saved) {
        return std::ranges::any_of(saved->findings, [&](const Finding* other) {
          return other->cause == warning->cause && other->stack.name == warning->stack.name;
        });
      };
      size_t since = finite_.size();
      while (since > 0 && has_it(finite_[since - 1])) --since;
      if (since == 0 && finite_.size() > 1) continue;
      good_ = since;
      return add(*warning, finite_.empty() ? &last : finite_[since]);
    }
  }

  void add(Finding finding, const Saved* bad) {
    if (bad != nullptr) story.first_bad = bad->summary.path;
    if (bad != nullptr && !finding.chart_step) finding.chart_step = bad->summary.step;
    findings.push_back(std::move(finding));
  }

  [[nodiscard]] size_t count_before(int64_t step) const {
    const auto is_before = [&](const Saved* saved) { return saved->summary.step.value_or(step) < step; };
    return static_cast<size_t>(std::ranges::find_if_not(finite_, is_before) - finite_.begin());
  }

  void add_drift() {
    const auto window = std::span(finite_).first(drift_end_.value_or(finite_.size()));
    int states = 0;
    for (const Grown& grown : find_drift(window)) {
      if (grown.is_state && ++states > kMaxDriftedStates) break;
      story.drifts.push_back({name_of(*window.back(), grown.row->name), window[grown.first]->summary.path,
                              window.back()->summary.path, grown.from, grown.row->health.largest});
    }
  }

  void advise() {
    // A finite checkpoint from after the loss or a weight blew up would only show the end of the trouble.
    size_t sound = good_;
    for (const LoggedEvent& event : logs.events) {
      if (event.lasts && count_before(event.step) > 0) sound = std::min(sound, count_before(event.step));
    }
    for (const Grown& grown : find_drift(finite_)) {
      if (grown.ruined) sound = std::min(sound, grown.first + 1);
    }
    if (sound > 0) story.resume_from = finite_[sound - 1]->summary.path;
    story.resume = sound > 0 ? how_to_resume(*finite_[sound - 1]) : "start the job again";
    if (sound < good_) story.resume += ", from before the trouble began";
    if (!findings.empty())
      story.resume += ", under `whynan run YOUR_SCRIPT`, which looks for the line at fault";
  }

  void conclude() {
    const bool is_whole =
        !story.checkpoints.empty() && std::ranges::none_of(logs.gaps, &Gap::whole) &&
        std::ranges::all_of(story.checkpoints, [](const auto& one) { return one.trouble.empty(); });
    const Severity worst = findings.empty() ? Severity::kNone : findings[0].severity;
    verdict = worst == Severity::kFault     ? Verdict::kFault
              : !is_whole                   ? Verdict::kUnchecked
              : worst == Severity::kWarning ? Verdict::kWarning
                                            : Verdict::kHealthy;
    if (good_ > 0) story.last_good = finite_[good_ - 1]->summary.path;
    story.events = logs.events;
    if (!findings.empty()) add_drift();
    if (!findings.empty() || (!is_whole && good_ > 0)) advise();
    for (Finding& finding : findings) {
      finding.last_good = story.last_good;
      finding.first_bad = story.first_bad;
      finding.fix = story.resume;
    }
  }

  std::span<const Saved> saved_;
  std::vector<const Saved*> finite_;  // the numbered ones before the first that is not
  size_t good_ = 0;                   // how many of those came before the trouble
  std::optional<size_t> drift_end_;
};

// The scan of every checkpoint, and an inquiry for each run.
class Job {
 public:
  Job(JobFolder folder, std::span<const fs::path> paths, const ScanSettings& settings, bool reads_logs)
      : folder_(std::move(folder)) {
    for (const RunFiles& run : folder_.runs) {
      for (const CheckpointFiles& one : run.checkpoints) {
        listings_.push_back(one.files.empty() ? scan::open_or_note(one.path)
                                              : weights::open_together(one.files));
        saved_.push_back({.files = &one});
      }
    }
    scan_ = scan_opened(listings_, settings);
    for (const fs::path& path : paths) scan_.trace += (scan_.trace.empty() ? "" : ", ") + path.string();
    share_out();
    std::span<Saved> rest = saved_;
    for (const RunFiles& run : folder_.runs) {
      const std::span<Saved> own = rest.first(run.checkpoints.size());
      rest = rest.subspan(own.size());
      summarise(own, scan_.errors);
      Inquiry inquiry(own, reads_logs ? read_logs(run) : LogStory());
      const bool is_empty =
          inquiry.story.checkpoints.empty() && inquiry.logs.losses == 0 && inquiry.logs.gaps.empty();
      if (!is_empty) runs_.emplace_back(run.home.string(), std::move(inquiry));
    }
    if (runs_.empty()) runs_.emplace_back("", Inquiry({}, {}));
  }

  [[nodiscard]] Report explained() const {
    const Inquiry& run = worst_run();
    Report report{.subject = Subject::kScan, .verdict = run.verdict, .findings = run.findings};
    for (const SavedCheckpoint& checkpoint : run.story.checkpoints) {
      if (!checkpoint.trouble.empty()) report.unwatched.push_back({checkpoint.trouble, 1, true});
    }
    if (run.story.checkpoints.empty())
      report.unwatched.push_back({"the weights: no checkpoint was found", 1, true});
    report.unwatched.insert(report.unwatched.end(), run.logs.gaps.begin(), run.logs.gaps.end());
    for (const std::string& error : folder_.errors) report.unwatched.push_back({error, 1, true});
    if (!folder_.errors.empty() && report.verdict != Verdict::kFault) report.verdict = Verdict::kUnchecked;
    report.trace = scan_.trace;
    report.precision = scan_.precision;
    report.summary =
        checkpoints_text() + "; " +
        (run.logs.losses == 0 ? "no logged loss"
                              : format("the loss at {}, up to step {}",
                                       counted(run.logs.losses, "logged step"), run.logs.last_step));
    report.post_mortem = story_of(run);
    return report;
  }

  // It keeps every finding, row and error of the scan.
  [[nodiscard]] Report scanned() const {
    const Inquiry& run = worst_run();
    Report report = scan_;
    if (run.source != nullptr) {
      report.findings.erase(report.findings.begin() + (run.source - scan_.findings.data()));
      report.findings.insert(report.findings.begin(), run.findings[0]);
    }
    report.errors.insert(report.errors.end(), folder_.errors.begin(), folder_.errors.end());
    for (const SavedCheckpoint& checkpoint : run.story.checkpoints) {
      if (checkpoint.trouble.empty() || std::ranges::count(report.errors, checkpoint.trouble) > 0) continue;
      std::erase_if(report.unwatched, [&](const Gap& gap) { return gap.what == checkpoint.trouble; });
      report.unwatched.push_back({checkpoint.trouble, 1, true});
    }
    if (report.verdict != Verdict::kFault && (run.verdict == Verdict::kUnchecked || !report.errors.empty()))
      report.verdict = Verdict::kUnchecked;
    report.summary = checkpoints_text();
    const std::shared_ptr<PostMortem> story = story_of(run);
    // Only a non-finite value makes a checkpoint bad for a scan.
    if (run.source == nullptr && !run.findings.empty())
      *story = {.checkpoints = story->checkpoints, .other_runs = story->other_runs};
    report.post_mortem = story;
    return report;
  }

 private:
  void share_out() {
    std::unordered_map<std::string, std::vector<Saved*>> owners;
    for (size_t at = 0; at < saved_.size(); ++at) {
      saved_[at].listing = &listings_[at];
      for (const weights::StoredTensor& tensor : listings_[at].tensors) {
        std::vector<Saved*>& owner = owners[tensor.file];
        if (owner.empty() || owner.back() != &saved_[at]) owner.push_back(&saved_[at]);
      }
    }
    for (const TensorRow& row : scan_.tensors->rows) {
      for (Saved* owner : owners[row.file]) owner->rows.push_back(&row);
    }
    for (const Finding& finding : scan_.findings) {
      for (Saved* owner : owners[finding.stack.frames[0].file]) owner->findings.push_back(&finding);
    }
  }

  // The latest of those that fared worst.
  [[nodiscard]] const Inquiry& worst_run() const {
    const auto rank_of = [](const auto& run) {
      const Verdict verdict = run.second.verdict;
      // It was stopped before it had saved anything, and says nothing of the others.
      if (run.second.story.checkpoints.empty() && run.second.findings.empty() && run.second.logs.gaps.empty())
        return std::pair(-1, false);
      return std::pair(verdict == Verdict::kFault       ? 3
                       : verdict == Verdict::kUnchecked ? 2
                                                        : 0,
                       !run.second.findings.empty());
    };
    return std::ranges::max_element(runs_.rbegin(), runs_.rend(), {}, rank_of)->second;
  }

  [[nodiscard]] std::shared_ptr<PostMortem> story_of(const Inquiry& run) const {
    auto story = std::make_shared<PostMortem>(run.story);
    for (const auto& [home, other] : runs_) {
      if (&other != &run) story->other_runs.emplace_back(home, other.verdict);
    }
    return story;
  }

  [[nodiscard]] std::string checkpoints_text() const {
    int64_t count = 0;
    for (const auto& [home, run] : runs_) count += std::ssize(run.story.checkpoints);
    return count == 0 ? "no checkpoint" : format("{} ({})", counted(count, "checkpoint"), scan_.summary);
  }

  JobFolder folder_;
  std::vector<weights::Checkpoint> listings_;
  std::vector<Saved> saved_;
  Report scan_;
  std::vector<std::pair<std::string, Inquiry>> runs_;  // by their folders
};

bool is_series(const RunFiles& run) {
  const auto is_sure = [](const CheckpointFiles& one) { return one.numbering && one.numbering->unit > 0; };
  return std::ranges::count_if(run.checkpoints, is_sure) > 1;
}

}  // namespace
}  // namespace whynan::post_mortem

bool whynan::holds_job_output(const std::filesystem::path& path) {
  std::error_code missing;
  if (!std::filesystem::is_directory(path, missing) || holds_run(path)) return false;
  return std::ranges::none_of(folders_of_run(path), holds_trace) &&
         !post_mortem::find_runs({&path, 1}).runs.empty();
}

whynan::Report whynan::explain_job_output(std::span<const std::filesystem::path> paths,
                                          const ScanSettings& settings) {
  return post_mortem::Job(post_mortem::find_runs(paths), paths, settings, true).explained();
}

whynan::Report whynan::scan_in_order(std::span<const std::filesystem::path> paths,
                                     const ScanSettings& settings) {
  // A path that is missing, or is no weight file, gets its message from the plain scan.
  const auto is_sound = [](const std::filesystem::path& path) {
    std::error_code missing;
    return std::filesystem::is_directory(path, missing) ||
           (std::filesystem::exists(path, missing) && weights::holds_weights(path));
  };
  if (!std::ranges::all_of(paths, is_sound)) return scan_weights(paths, settings);
  post_mortem::JobFolder folder = post_mortem::find_runs(paths);
  if (std::ranges::none_of(folder.runs, post_mortem::is_series)) return scan_weights(paths, settings);
  return post_mortem::Job(std::move(folder), paths, settings, false).scanned();
}
