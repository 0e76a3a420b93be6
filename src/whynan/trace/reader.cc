#include "whynan/trace/reader.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "whynan/base/error.h"
#include "whynan/base/file.h"
#include "whynan/base/framing.h"
#include "whynan/trace/codec.h"
#include "whynan/trace/presence.h"
#include "whynan/trace/roster.h"
#include "whynan/trace/run_folder.h"

namespace whynan {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> files_ending(const fs::path& folder, std::string_view suffix) {
  std::vector<fs::path> files;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    if (entry.path().extension() == suffix) files.push_back(entry.path());
  }
  std::sort(files.begin(), files.end());
  return files;
}

bool is_gone(const fs::path& path) {
  std::error_code error;
  return !fs::exists(path, error) && !error;
}

// Returns what stopped the reading, if damage did. A running process may remove a file after it is listed.
std::optional<Gap> read_file(const fs::path& path, const RecordHandler& handle, const bool& stop,
                             const StackFilter& wants = {}) {
  std::optional<MappedFile> file;
  try {
    file.emplace(path);
  } catch (const Error&) {
    if (std::error_code error; is_gone(path) && !fs::is_symlink(path, error)) return std::nullopt;
    throw;
  }
  FrameReader frames(file->bytes());
  while (const auto block = frames.next()) {
    try {
      decode_block(*block, handle, wants);
    } catch (const Error& error) {
      throw Error(fmt::format("{}, byte {}: {}", path.string(), frames.offset(), error.what()));
    }
    if (stop) break;
  }
  if (frames.damage() == FrameReader::Damage::kNone) return std::nullopt;
  const bool torn = frames.damage() == FrameReader::Damage::kTorn;
  // A torn record may be one that is still being written.
  return Gap{fmt::format("{} from byte {}: {}", path.string(), frames.offset(),
                         torn ? "the last record is torn" : "bad checksum"),
             1, !torn};
}

std::vector<fs::path> journals_in(const fs::path& folder, const fs::path& spill) {
  std::vector<fs::path> files = files_ending(folder, ".journal");
  // The spill continues the other journals, so it comes last.
  std::stable_partition(files.begin(), files.end(),
                        [](const fs::path& file) { return file.filename() != kSpillName; });
  if (!spill.empty()) files.push_back(spill);
  if (!files.empty()) return files;
  std::error_code error;
  if (const fs::directory_iterator listing(folder, error); error == std::errc::permission_denied)
    throw Error(
        fmt::format("{}: cannot be read: a trace is private to the user who made it", folder.string()));
  throw Error(fmt::format("{}: {}", folder.string(),
                          fs::exists(folder, error)
                              ? "not a trace folder: it holds no .journal file, and no tfdbg dump"
                              : "no such folder"));
}

// A job has a launcher on each machine. The one that fared worst speaks for them all.
void add_run(Trace& trace, Run run) {
  const auto trouble = [](const Run& one) {
    return std::tuple(!one.exit_status, one.signal, one.exit_status != 0);
  };
  if (!trace.run || trouble(run) > trouble(*trace.run)) trace.run = std::move(run);
}

// By process: how its journal shows that it has lost its end, where a fault may have stood.
using LostEnds = std::map<std::string, std::string>;

// For a file whose process is gone. Empty if nothing is lost.
std::string check_end(Trace& trace, const fs::path& file) {
  if (std::error_code error; fs::file_size(file, error) == 0) return file.string() + ": the file is empty";
  const auto found = trace.journals.find(file.stem());
  if (found == trace.journals.end() || found->second.process.pid == 0) return "";
  Progress& progress = found->second.progress;
  if (progress.finished) return "";
  const Departure departure = departure_of(file.parent_path(), file.stem());
  progress.terminated = progress.terminated || departure == Departure::kStopped;
  const bool is_cut = departure == Departure::kFinished && !progress.terminated;
  return is_cut ? file.string() + ": the end of the file is missing" : "";
}

// Returns the processes that it has records of.
std::set<std::string> add_file(Trace& trace, const fs::path& file, const StackFilter& wants, LostEnds& lost) {
  std::set<std::string> processes;
  std::set<std::string, std::less<>> writers;  // those, and launchers
  std::optional<Run> run;
  const RecordHandler add = [&](std::string_view process, Record&& record) {
    if (!writers.contains(process)) writers.emplace(process);
    if (auto* launched = std::get_if<Run>(&record)) {
      run = std::move(*launched);
    } else {
      trace.journals[*processes.emplace(process).first].add(std::move(record));
    }
  };
  // Asked first: a process that ends meanwhile must not read as killed.
  const bool is_running = is_present(file.parent_path(), file.stem().string());
  std::optional<Gap> gap = read_file(file, add, false, wants);
  const bool is_spill = file.filename() == kSpillName || file.extension() != ".journal";
  // A process goes on in the spill with the block that it could not write.
  if (is_spill) std::erase_if(lost, [&](const auto& entry) { return writers.contains(entry.first); });
  if (gap && gap->whole) {
    trace.damage.push_back(std::move(*gap));
  } else if (!is_running && (gap || file.extension() == ".journal")) {
    if (std::string how = gap ? gap->what : check_end(trace, file); !how.empty())
      lost[file.stem()] = std::move(how);
  }
  if (run) {
    trace.is_running = trace.is_running || (is_running && !run->exit_status);
    add_run(trace, std::move(*run));
  }
  for (const std::string& process : processes) {
    Journal& journal = trace.journals[process];
    journal.is_running = (journal.is_running || is_running) && !journal.progress.finished;
  }
  return processes;
}

void add_losses(Trace& trace, const std::vector<fs::path>& folders, LostEnds lost) {
  for (const fs::path& folder : folders) {
    const auto journal_of = [&](const std::string& process) { return folder / (process + ".journal"); };
    const auto is_missing = [&](const std::string& process) {
      return !trace.journals.contains(process) && is_gone(journal_of(process));
    };
    const auto note_missing = [&](const std::string& process) {
      lost.try_emplace(process, journal_of(process).string() + ": the file is missing");
    };
    for (const auto& [process, bytes] : read_roster(folder)) {
      if (is_missing(process)) note_missing(process);
      if (std::error_code error; fs::file_size(journal_of(process), error) < bytes)
        lost.try_emplace(process, journal_of(process).string() + ": the end of the file is missing");
    }
    // A journal that is removed to make room goes after its segments.
    for (const fs::path& segment : files_ending(folder, ".events")) {
      if (is_missing(segment.stem().stem()) && !is_gone(segment)) note_missing(segment.stem().stem());
    }
  }
  for (auto& [process, how] : lost) trace.damage.push_back({std::move(how), 1, true});
}

// Processes may outlive the program. A job that was asked to stop takes a moment to do so.
void settle_running(Trace& trace, const std::vector<fs::path>& folders) {
  const bool is_left_behind = trace.run && trace.run->exit_status && !was_stopped(*trace.run);
  std::map<int64_t, bool> leftovers;  // by pid, whether it may be at work
  for (const auto& [key, journal] : trace.journals) {
    if (!journal.is_running) continue;
    const bool is_worker = journal.process.forked && journal.process.ranks == 0;
    trace.is_running = trace.is_running || !is_worker;
    if (is_left_behind && journal.progress.ops > 0) leftovers[journal.process.pid] = true;
  }
  for (const fs::path& folder : folders) {
    for (const fs::path& file : files_ending(folder, kPresenceSuffix)) {
      const std::string key = file.stem();
      if (!key.starts_with(kLeftoverPrefix) || !is_present(folder, key)) continue;
      leftovers.try_emplace(std::strtoll(key.substr(key.rfind('-') + 1).c_str(), nullptr, 10),
                            !key.starts_with(kIdleLeftoverPrefix));
    }
  }
  for (const auto& [pid, may_work] : leftovers) {
    trace.is_running = true;
    if (!may_work) continue;
    trace.damage.push_back({fmt::format("the rest of process {}, which has outlived the program; wait for it "
                                        "in the program, or run whynan explain when it has ended",
                                        pid),
                            1, true});
  }
}

void add_cited_stacks(Journal& journal, const fs::path& file) {
  journal.keep_cited_sites();
  std::set<uint32_t> cited;
  for (const auto& [id, site] : journal.sites) cited.insert(site.stack);
  if (cited.empty()) return;
  const RecordHandler add = [&](std::string_view, Record&& record) {
    if (std::holds_alternative<Stack>(record)) journal.add(std::move(record));
  };
  read_file(file, add, false, [&](uint32_t id) { return cited.contains(id); });
}

const fs::path& home_of(const Trace& trace, const std::string& process) {
  const auto home = trace.homes.find(process);
  return home != trace.homes.end() ? home->second : trace.folder;
}

}  // namespace

Trace read_trace(const fs::path& folder) {
  Trace trace{folder};
  LostEnds lost;
  for (const fs::path& file : journals_in(folder, {})) add_file(trace, file, {}, lost);
  add_losses(trace, {folder}, std::move(lost));
  settle_running(trace, {folder});
  return trace;
}

Trace read_abridged(const std::vector<fs::path>& folders, const fs::path& spill) {
  Trace trace{.folder = folders.at(0), .is_abridged = true};
  LostEnds lost;
  for (const fs::path& folder : folders) {
    const std::vector<fs::path> files = journals_in(folder, spill);
    std::error_code error;
    // What a spill continues may be cited there.
    const bool has_spill =
        files.back() == spill ? fs::file_size(spill, error) > 0 : files.back().filename() == kSpillName;
    const StackFilter wants = has_spill ? StackFilter() : [](uint32_t) { return false; };
    for (const fs::path& file : files) {
      if (trace.homes.contains(file.stem())) continue;  // a copy, or a folder that was named twice
      for (const std::string& process : add_file(trace, file, wants, lost)) {
        trace.homes.try_emplace(process, folder);
        if (!has_spill) add_cited_stacks(trace.journals[process], file);
      }
    }
  }
  add_losses(trace, folders, std::move(lost));
  settle_running(trace, folders);
  return trace;
}

Journal unabridged(const Trace& trace, const std::string& process) {
  Journal journal = trace.journals.at(process);
  const fs::path file = home_of(trace, process) / (process + ".journal");
  const RecordHandler add = [&](std::string_view, Record&& record) {
    if (std::holds_alternative<Stack>(record) || std::holds_alternative<Site>(record))
      journal.add(std::move(record));
  };
  std::error_code error;
  if (trace.is_abridged && fs::exists(file, error)) read_file(file, add, false);
  return journal;
}

void read_events(Trace& trace, const std::string& process, const std::function<bool(const Record&)>& handle) {
  bool stop = false;
  int64_t next = 0;        // how many events came before the one that is due
  bool is_repeat = false;  // segments that were merged into a later one may still be there
  const RecordHandler pass = [&](std::string_view, Record&& record) {
    if (const auto* before = std::get_if<Progress>(&record)) {
      is_repeat = before->ops < next;
      if (before->ops <= next) return;
      const int64_t missing = before->ops - next;
      next = before->ops;
      stop = stop || !handle(Progress{.steps = before->steps, .thinned_events = missing});
    } else if (!is_repeat) {
      next += next < INT64_MAX ? 1 : 0;
      stop = stop || !handle(record);
    }
  };
  const fs::path& home = home_of(trace, process);
  const auto [listing, is_new] = trace.segments.try_emplace(home);
  std::vector<fs::path>& files = listing->second;
  if (is_new) files = files_ending(home, ".events");
  const auto journal = trace.journals.find(process);
  const bool is_running = journal != trace.journals.end() && journal->second.is_running;
  const std::string prefix = process + ".";
  for (fs::path file = home / prefix; !stop;) {
    const auto following = std::upper_bound(files.begin(), files.end(), file);
    if (following == files.end() || !following->filename().string().starts_with(prefix)) break;
    file = *following;
    try {
      const auto gap = read_file(file, pass, stop);
      if (gap && (gap->whole || !is_running)) trace.damage.push_back({gap->what, 1});
    } catch (const Error& error) {
      trace.damage.push_back({error.what(), 1});  // the verdict rests on the journals alone
    }
    // What was kept of it may be in a segment that is newer than the listing.
    if (is_gone(file)) files = files_ending(home, ".events");
  }
}

void read_all_events(Trace& trace, const EventHandler& handle) {
  if (trace.replay) return trace.replay(handle);
  bool goes_on = true;
  for (auto entry = trace.journals.begin(); entry != trace.journals.end() && goes_on; ++entry) {
    read_events(trace, entry->first, [&](const Record& record) {
      const auto* event = std::get_if<Event>(&record);
      return goes_on = event == nullptr || handle(entry->second, *event);
    });
  }
}

}  // namespace whynan
