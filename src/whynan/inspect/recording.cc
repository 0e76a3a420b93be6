#include "whynan/inspect/recording.h"

#include <fmt/core.h>

#include "whynan/base/source_lines.h"
#include "whynan/blame/phrases.h"
#include "whynan/formats/tfdbg/v1_dump.h"
#include "whynan/formats/tfdbg/v2_reader.h"
#include "whynan/trace/run_folder.h"

namespace whynan::inspect {

Contents Contents::damaged(std::string_view why) {
  Contents contents;
  contents.summary.note = "damaged";
  contents.damage = why;
  return contents;
}

void Recording::stream(const Chooser& choose, const Visitor& visit) {
  // The readers would take what a visitor throws for damage to their files.
  std::exception_ptr thrown;
  offer_entries([&](const Entry& entry) { return thrown ? Want::kStop : choose(entry); },
                [&](const Entry& entry, const Contents& contents) {
                  try {
                    visit(entry, contents);
                  } catch (const Error&) {
                    thrown = std::current_exception();
                  }
                });
  if (thrown) std::rethrow_exception(thrown);
}

std::vector<std::string> Recording::source(const std::string& path,
                                           const std::map<int64_t, std::string>& recorded) const {
  return unchanged_source(path, recorded);
}

std::string Recording::why_no_elements(const Entry& entry) const {
  if (kind() == "trace") return "a whynan trace keeps a summary of each tensor, and no elements";
  return fmt::format("{} keeps no elements; {} does", entry.debug_op,
                     kind() == "tfdbg1" ? "DebugIdentity" : "FULL_TENSOR");
}

void Recording::note(std::string_view text) {
  if (noted_.emplace(text).second) notes_.emplace_back(text);
}

void Recording::note_gaps(const Trace& trace) {
  for (const Gap& gap : trace.damage) note("not read: " + gap.what);
  for (const auto& [process, journal] : trace.journals) {
    const Progress& progress = journal.progress;
    for (const Gap& gap : progress.gaps) note("not recorded: " + gap.what);
    if (progress.lost_events > 0) note(counted(progress.lost_events, "op") + " could not be stored");
    if (progress.thinned_events > 0)
      note(counted(progress.thinned_events, "old op") + " thinned out, to keep within --max-trace-size");
    if (!progress.finished && !journal.process.forked)
      note(journal.is_running ? "a process still runs" : "a process was killed");
  }
}

std::unique_ptr<Recording> open_recording(const std::filesystem::path& path) {
  if (!holds_trace(path)) {
    if (tfdbg::is_v1_dump(path)) return open_v1_dump(path);
    if (!tfdbg::find_file_sets(path).empty()) return open_v2_dump(path);
  }
  return open_stored_trace(latest_run(path));
}

}  // namespace whynan::inspect
