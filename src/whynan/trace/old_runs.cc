#include "whynan/trace/old_runs.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "whynan/base/error.h"
#include "whynan/base/paths.h"
#include "whynan/base/record_file.h"
#include "whynan/trace/codec.h"
#include "whynan/trace/presence.h"
#include "whynan/trace/reader.h"
#include "whynan/trace/roster.h"
#include "whynan/trace/run_folder.h"

namespace whynan {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::error_code error;
  return {fs::directory_iterator(folder, error), fs::directory_iterator()};
}

bool is_real_folder(const fs::path& path) {
  std::error_code error;
  return fs::is_directory(fs::symlink_status(path, error));
}

// Other programs have files of that ending too.
bool is_our_journal(const fs::path& path) {
  if (path.extension() != ".journal") return false;
  return RecordFile(path).next([](std::string_view block) {
    decode_block(
        block, [](std::string_view, Record&&) {}, [](uint32_t) { return false; });
  });
}

bool add_part(StoredRun& run, const fs::path& folder) {
  const std::vector<fs::path> files = entries_of(folder);
  if (std::none_of(files.begin(), files.end(), is_our_journal)) return false;
  run.parts.push_back(folder);
  for (const fs::path& file : files) {
    std::error_code error;
    if (file.extension() == ".journal")
      run.last_write = std::max(run.last_write, fs::last_write_time(file, error));
  }
  return true;
}

void remove_or_throw(const fs::path& path) {
  std::error_code error;
  fs::remove(path, error);
  if (error) throw Error(fmt::format("{}: cannot be removed: {}", path.string(), error.message()));
}

void remove_reproducer(const fs::path& folder, const std::string& name) {
  const fs::path path = folder / name;
  if (!is_real_folder(path) || !is_within(path, folder) || is_within(folder, path)) return;
  // The user may have worked in it.
  for (const char* file : {"repro.py", "README.txt", "inputs.safetensors", "forward.safetensors",
                           "batch.safetensors", "rows.csv"})
    remove_or_throw(path / file);
  std::error_code error;
  fs::remove(path, error);
  if (!is_within(folder, path.parent_path())) fs::remove(path.parent_path(), error);
}

void remove_part(const fs::path& folder) {
  const std::vector<fs::path> files = entries_of(folder);
  std::set<fs::path> keys;
  for (const fs::path& file : files) {
    if (is_our_journal(file)) keys.insert(file.stem());
  }
  // The launcher copies its notes to a journal.
  const bool has_notes = std::any_of(keys.begin(), keys.end(),
                                     [](const fs::path& key) { return key.string().starts_with("notes-"); });
  for (const auto& [key, journal] : read_abridged({folder}).journals) {
    for (const auto& [birth, name] : journal.reproducers) remove_reproducer(folder, name);
  }
  for (const fs::path& file : files) {
    const bool is_note = file.extension() == kPresenceSuffix || file.extension() == kDraftSuffix;
    std::error_code error;
    const bool is_sharing_note =
        file.filename().string().starts_with(kSharingPrefix) && fs::is_empty(file, error);
    const bool is_leftover = file.filename().string().starts_with(kLeftoverPrefix);
    const bool is_ours = (file.filename() == kNotesName && has_notes) || file.filename() == kRosterName ||
                         is_sharing_note || (is_note && (keys.contains(file.stem()) || is_leftover)) ||
                         (file.extension() == ".events" && keys.contains(file.stem().stem()));
    if (is_ours && !is_real_folder(file)) remove_or_throw(file);
  }
  // Last, so that what an interruption leaves is still a trace.
  for (const fs::path& key : keys) remove_or_throw(folder / (key.string() + ".journal"));
  std::error_code error;
  fs::remove(folder, error);
}

}  // namespace

std::vector<StoredRun> stored_runs(const fs::path& runs) {
  std::error_code error;
  if (const fs::directory_iterator listing(runs, error); error)
    throw Error(fmt::format("{}: cannot be listed: {}", runs.string(), error.message()));
  std::vector<StoredRun> found;
  for (const fs::path& folder : entries_of(runs)) {
    if (!is_real_folder(folder)) continue;
    StoredRun run{folder, {}, fs::file_time_type::min()};
    // A folder of numbered runs is not the machines of one job.
    if (!add_part(run, folder) && latest_run(folder) == folder) {
      for (const fs::path& part : entries_of(folder)) {
        if (is_real_folder(part)) add_part(run, part);
      }
    }
    if (!run.parts.empty()) found.push_back(std::move(run));
  }
  std::sort(found.begin(), found.end(), [](const StoredRun& a, const StoredRun& b) {
    return std::tie(a.last_write, a.folder) < std::tie(b.last_write, b.folder);
  });
  return found;
}

bool is_in_use(const StoredRun& run) {
  for (const fs::path& part : run.parts) {
    for (const fs::path& file : entries_of(part)) {
      if (file.extension() == kPresenceSuffix && is_present(part, file.stem())) return true;
    }
  }
  return false;
}

void remove_run(const StoredRun& run) {
  std::for_each(run.parts.begin(), run.parts.end(), remove_part);
  std::error_code error;
  fs::remove(run.folder, error);
}

}  // namespace whynan
