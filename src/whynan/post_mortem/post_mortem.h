#pragma once

#include "whynan/scan/scan.h"

namespace whynan {

// Whether the path is a folder with checkpoints or logs, and no trace or dump.
bool holds_job_output(const std::filesystem::path& path);

// What went wrong in a job that was not watched, from the checkpoints and logs in these folders.
Report explain_job_output(std::span<const std::filesystem::path> paths, const ScanSettings& settings = {});

// As scan_weights. If the paths hold a series of checkpoints, those are taken in step order, and the report
// says which is the first bad one.
Report scan_in_order(std::span<const std::filesystem::path> paths, const ScanSettings& settings = {});

}  // namespace whynan
