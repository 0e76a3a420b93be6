#pragma once

#include "whynan/trace/reader.h"

namespace whynan {

// Whether this is a whynan trace or a tfdbg dump.
bool holds_run(const std::filesystem::path& path);

// Reads a whynan trace, the latest of a folder of them, or a tfdbg v1 or v2 dump. Throws Error for anything
// else.
Trace open_trace(const std::filesystem::path& path);
// The same, abridged, and merged from all the folders of one job.
Trace open_job(const std::vector<std::filesystem::path>& paths);

namespace tfdbg {

// With `events`, each op is handed over too.
Trace import_v1(const std::filesystem::path& root, const EventHandler* events);
Trace import_v2(const std::filesystem::path& path, const EventHandler* events);

}  // namespace tfdbg
}  // namespace whynan
