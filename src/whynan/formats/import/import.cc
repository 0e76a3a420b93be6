#include "whynan/formats/import/import.h"

#include "whynan/formats/tfdbg/v1_dump.h"
#include "whynan/formats/tfdbg/v2_reader.h"
#include "whynan/trace/run_folder.h"

namespace whynan {

Trace open_trace(const std::filesystem::path& path) {
  const auto import = tfdbg::is_v1_dump(path)                ? tfdbg::import_v1
                      : !tfdbg::find_file_sets(path).empty() ? tfdbg::import_v2
                                                             : nullptr;
  if (import == nullptr || holds_trace(path)) return read_trace(latest_run(path));
  Trace trace = import(path, nullptr);
  // Events are far too many to keep, so the dump is read again for them.
  trace.replay = [import, path](const EventHandler& handle) { import(path, &handle); };
  return trace;
}

}  // namespace whynan
