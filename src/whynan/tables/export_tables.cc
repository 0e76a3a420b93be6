#include "whynan/tables/export_tables.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <unordered_set>

#include "whynan/base/escape_controls.h"
#include "whynan/base/output.h"
#include "whynan/blame/phrases.h"
#include "whynan/blame/verdict.h"
#include "whynan/formats/import/import.h"
#include "whynan/report/terminal.h"
#include "whynan/tables/table_file.h"

namespace whynan::tables {
namespace {

namespace fs = std::filesystem;

fs::path partition(const fs::path& table, int64_t rank) { return table / fmt::format("rank={}", rank); }

// The events and sites of one rank, whose processes come one after another.
class RankFiles {
 public:
  RankFiles(const fs::path& folder, int64_t rank, const BatchWriter& write)
      : events_(partition(folder / "events", rank), write),
        sites_(partition(folder / "sites", rank), write) {}

  void add(ProcessRow& process, const Journal& journal, const Event& event) {
    if (process.events++ == 0) written_sites_.clear();
    // By use, since a dump's sites come with its events, and analysis adds those of other ranks to a journal.
    if (written_sites_.insert(event.site).second)
      sites_.add({process.key, event.site, journal.site(event.site), journal.stack_of(event.site)});
    for (size_t output = 0; output < std::max<size_t>(event.outputs.size(), 1); ++output)
      events_.add({process.key, &event, output});
  }

  void finish() {
    events_.finish();
    sites_.finish();
  }

 private:
  TableFile<EventRow> events_;
  TableFile<SiteRow> sites_;
  std::unordered_set<uint32_t> written_sites_;
};

class JobExport {
 public:
  JobExport(Trace& trace, fs::path folder, const BatchWriter& write)
      : trace_(trace), folder_(std::move(folder)), write_(write) {
    for (const auto& [key, journal] : trace.journals)
      ranks_[journal.process.rank].push_back({key, journal.process, journal.progress});
    if (ranks_.empty()) ranks_.try_emplace(0);
  }

  // Returns how many there were.
  int64_t write_events() {
    if (trace_.replay) {
      write_imported_events();
    } else {
      write_stored_events();
    }
    int64_t events = 0;
    TableFile<ProcessRow> file(folder_ / "processes", write_);
    for (const auto& [rank, processes] : ranks_) {
      for (const ProcessRow& process : processes) {
        file.add(process);
        events += process.events;
      }
    }
    file.finish();
    return events;
  }

  void write_findings(const std::vector<Finding>& findings) const {
    std::set<int64_t> ranks;
    for (const Finding& finding : findings) ranks.insert(finding.rank);
    if (ranks.empty()) ranks.insert(ranks_.begin()->first);
    for (const int64_t rank : ranks) {
      TableFile<FindingRow> file(partition(folder_ / "findings", rank), write_);
      for (int64_t position = 0; position < std::ssize(findings); ++position) {
        if (findings[position].rank == rank) file.add({position, findings[position]});
      }
      file.finish();
    }
  }

  void write_module_errors(const std::vector<ModuleError>& modules) const {
    TableFile<ModuleErrorRow> file(folder_ / "module_errors", write_);
    for (int64_t position = 0; position < std::ssize(modules); ++position)
      file.add({position, modules[position]});
    file.finish();
  }

  // Those of the report, and those that only reading every event shows.
  [[nodiscard]] std::vector<Gap> write_gaps(const Report& report) const {
    std::vector<Gap> gaps = report.unwatched;
    std::set<std::string> known;
    for (const Gap& gap : gaps) known.insert(gap.what);
    for (const Gap& gap : trace_.damage) {
      if (known.insert(gap.what).second) gaps.push_back(gap);
    }
    if (report.thinned_events > 0) gaps.push_back({"old events that were thinned", report.thinned_events});
    if (absent_events_ > report.thinned_events)
      gaps.push_back({"events of deleted or damaged segments", absent_events_ - report.thinned_events});
    if (report.is_running) gaps.push_back({"the rest of the run: it is still going", 1});
    // Their sinks are written at once, so the verdict need not mention them.
    const auto workers = std::count_if(trace_.journals.begin(), trace_.journals.end(), [](const auto& entry) {
      return entry.second.process.forked && !entry.second.progress.finished;
    });
    if (workers > 0) gaps.push_back({"the last events of forked processes that did not finish", workers});
    if (!report.cut_short.empty()) gaps.push_back({"the rest of the run: " + report.cut_short, 1});
    TableFile<Gap> file(folder_ / "unwatched", write_);
    for (const Gap& gap : gaps) file.add(gap);
    file.finish();
    return gaps;
  }

 private:
  void write_stored_events() {
    for (auto& [rank, processes] : ranks_) {
      RankFiles files(folder_, rank, write_);
      for (ProcessRow& process : processes) write_process(process, files);
      files.finish();
    }
  }

  // Only one process's sites and stacks are in memory at a time.
  void write_process(ProcessRow& process, RankFiles& files) {
    const std::string key(process.key);
    const Journal journal = unabridged(trace_, key);
    read_events(trace_, key, [&](const Record& record) {
      if (const auto* event = std::get_if<Event>(&record)) files.add(process, journal, *event);
      return true;
    });
    absent_events_ +=
        std::max<int64_t>(process.progress.ops - process.progress.lost_events - process.events, 0);
  }

  // A dump has one process for each rank, and is replayed in the order of the ranks.
  void write_imported_events() {
    auto current = ranks_.begin();
    std::optional<RankFiles> files(std::in_place, folder_, current->first, write_);
    trace_.replay([&](const Journal& journal, const Event& event) {
      if (journal.process.rank != current->first) {
        const auto next = ranks_.find(journal.process.rank);
        if (next == ranks_.end()) return false;  // a client that joined a live dump since it was opened
        files->finish();
        files.emplace(folder_, (current = next)->first, write_);
      }
      files->add(current->second.at(0), journal, event);
      return true;
    });
    files->finish();
  }

  Trace& trace_;
  fs::path folder_;
  const BatchWriter& write_;
  std::map<int64_t, std::vector<ProcessRow>> ranks_;
  int64_t absent_events_ = 0;
};

}  // namespace

ExportMessages export_tables(const std::vector<fs::path>& paths, const fs::path& out,
                             const BatchWriter& write) {
  const OutputFolder output(
      out, {.inputs = paths,
            .why_empty = ", and a query would mix its files with the new ones; choose another folder"});
  Trace trace = open_job(paths);
  // First, so that damage to the events cannot make the findings differ from those of `whynan explain`.
  const Report report = analyse(trace, {.has_all_machines = true});
  JobExport job(trace, output.draft(), write);
  const int64_t events = job.write_events();
  job.write_findings(report.findings);
  job.write_module_errors(report.module_errors);
  ExportMessages messages{fmt::format("whynan: exported {} and {} to {}\n", counted(events, "op"),
                                      counted(std::ssize(report.findings), "finding"),
                                      escape_controls(out.string()))};
  for (const Gap& gap : job.write_gaps(report))
    messages.warnings += fmt::format("whynan: left out: {}\n", escape_controls(gap_text(gap)));
  output.publish();
  return messages;
}

}  // namespace whynan::tables
