#pragma once

#include "whynan/trace/reader.h"

// Each writes new files in `folder`, returns how many ops they cover, and throws WriteError.
namespace whynan {

// A file set for TensorBoard's Debugger V2, with each op as an execution.
int64_t export_tfdbg2(Trace& trace, const std::filesystem::path& folder);
// Each module's health over the steps, as scalars and histograms.
int64_t export_tensorboard(Trace& trace, const std::filesystem::path& folder);

}  // namespace whynan
