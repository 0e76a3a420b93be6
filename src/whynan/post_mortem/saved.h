#pragma once

#include "whynan/analysis/post_mortem.h"
#include "whynan/analysis/tensor_table.h"
#include "whynan/formats/weights/weights.h"
#include "whynan/post_mortem/job_folder.h"

namespace whynan::post_mortem {

// A checkpoint, with what a scan found in it. It points into the scan's report.
struct Saved {
  const CheckpointFiles* files = nullptr;
  const weights::Checkpoint* listing = nullptr;
  std::vector<const TensorRow*> rows;
  std::vector<const Finding*> findings;
  SavedCheckpoint summary;

  [[nodiscard]] bool is_numbered() const { return files->numbering.has_value(); }
};

// Fills in the summaries of one run's checkpoints. `errors` are those of the scan.
void summarise(std::span<Saved> run, std::span<const std::string> errors);

// Whether a note of the scan's, on a file that it passed over, may concern weights.
bool may_concern_weights(std::string_view note);
bool is_optimizer_state(const fs::path& file, std::string_view key);
// The same for a tensor in each checkpoint of a run.
std::string identity_of(const fs::path& file, std::string_view key);

}  // namespace whynan::post_mortem
