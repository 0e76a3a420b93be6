#include "whynan/trace/reader.h"

#include <fmt/core.h>

#include <algorithm>

#include "whynan/base/error.h"
#include "whynan/base/file.h"
#include "whynan/base/framing.h"
#include "whynan/trace/codec.h"
#include "whynan/trace/run_folder.h"

namespace whynan {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> files_named(const fs::path& folder, std::string_view prefix, std::string_view suffix) {
  std::vector<fs::path> files;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(prefix) && name.ends_with(suffix)) files.push_back(entry.path());
  }
  std::sort(files.begin(), files.end());
  return files;
}

// Returns what stopped the reading, if damage did.
std::optional<Gap> read_file(const fs::path& path, const RecordHandler& handle, const bool& stop) {
  const MappedFile file(path);
  FrameReader frames(file.bytes());
  while (const auto block = frames.next()) {
    try {
      decode_block(*block, handle);
    } catch (const Error& error) {
      throw Error(fmt::format("{}, byte {}: {}", path.string(), frames.offset(), error.what()));
    }
    if (stop) break;
  }
  if (frames.damage() == FrameReader::Damage::kNone) return std::nullopt;
  const bool torn = frames.damage() == FrameReader::Damage::kTorn;
  // A torn record is the last one written. Behind a bad checksum there may be any number of faults.
  return Gap{fmt::format("{} from byte {}: {}", path.string(), frames.offset(),
                         torn ? "the last record is torn" : "bad checksum"),
             1, !torn};
}

}  // namespace

Trace read_trace(const fs::path& folder, const fs::path& spill) {
  Trace trace{folder};
  std::vector<fs::path> files = files_named(folder, "", ".journal");
  // The spill continues the other journals, so it comes last.
  std::stable_partition(files.begin(), files.end(),
                        [](const fs::path& file) { return file.filename() != kSpillName; });
  if (!spill.empty()) files.push_back(spill);
  if (files.empty()) {
    std::error_code error;
    throw Error(fmt::format("{}: {}", folder.string(),
                            fs::exists(folder, error)
                                ? "not a trace folder: it holds no .journal file, and no tfdbg dump"
                                : "no such folder"));
  }
  const RecordHandler add = [&](std::string_view process, Record&& record) {
    if (auto* run = std::get_if<Run>(&record)) {
      trace.run = std::move(*run);
    } else {
      trace.journals[std::string(process)].add(std::move(record));
    }
  };
  for (const fs::path& file : files) {
    if (auto gap = read_file(file, add, false)) trace.damage.push_back(std::move(*gap));
  }
  return trace;
}

void read_events(Trace& trace, const std::string& process, const std::function<bool(const Record&)>& handle) {
  bool stop = false;
  const RecordHandler pass = [&](std::string_view, Record&& record) { stop = stop || !handle(record); };
  for (const fs::path& file : files_named(trace.folder, process + ".", ".events")) {
    if (stop) break;
    try {
      if (const auto gap = read_file(file, pass, stop)) trace.damage.push_back({gap->what, 1});
    } catch (const Error& error) {
      trace.damage.push_back({error.what(), 1});  // the verdict rests on the journals alone
    }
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
