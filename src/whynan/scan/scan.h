#pragma once

#include <filesystem>
#include <functional>
#include <span>

#include "whynan/blame/report.h"
#include "whynan/formats/weights/weights.h"

namespace whynan {

struct ScanSettings {
  std::optional<DType> as;                                              // a float type to try each tensor in
  bool histograms = false;                                              // sampled
  std::function<void(int64_t done_bytes, int64_t all_bytes)> progress;  // from any thread, one call at a time
};

// The health of every tensor in these weight files and folders. What cannot be read goes to Report::errors.
Report scan_weights(std::span<const std::filesystem::path> paths, const ScanSettings& settings = {});
// The same for what has been opened already.
Report scan_opened(std::span<const weights::Checkpoint> checkpoints, const ScanSettings& settings = {});

}  // namespace whynan
