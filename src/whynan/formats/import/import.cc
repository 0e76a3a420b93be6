#include "whynan/formats/import/import.h"

#include "whynan/base/error.h"
#include "whynan/formats/tfdbg/v1_dump.h"
#include "whynan/formats/tfdbg/v2_reader.h"
#include "whynan/trace/run_folder.h"

namespace whynan {
namespace {

auto importer_of(const std::filesystem::path& path) -> decltype(&tfdbg::import_v1) {
  if (holds_trace(path)) return nullptr;
  if (tfdbg::is_v1_dump(path)) return tfdbg::import_v1;
  return tfdbg::find_file_sets(path).empty() ? nullptr : tfdbg::import_v2;
}

}  // namespace

bool holds_run(const std::filesystem::path& path) {
  return holds_trace(path) || importer_of(path) != nullptr;
}

Trace open_job(const std::vector<std::filesystem::path>& paths) {
  std::vector<std::filesystem::path> folders;
  for (const std::filesystem::path& path : paths) {
    if (importer_of(path) != nullptr) {
      if (paths.size() == 1) return open_trace(path);
      throw Error(path.string() + ": a tfdbg dump cannot be merged with other folders");
    }
    const std::vector<std::filesystem::path> parts = folders_of_run(path);
    folders.insert(folders.end(), parts.begin(), parts.end());
  }
  Trace trace = read_abridged(folders);
  if (paths.size() == 1) trace.folder = latest_run(paths[0]);
  return trace;
}

Trace open_trace(const std::filesystem::path& path) {
  const auto import = importer_of(path);
  if (import == nullptr) return read_trace(latest_run(path));
  Trace trace = import(path, nullptr);
  // Events are far too many to keep, so the dump is read again for them.
  trace.replay = [import, path](const EventHandler& handle) { import(path, &handle); };
  return trace;
}

}  // namespace whynan
