#pragma once

#include <cuda_runtime_api.h>

#include "whynan/health/device/job.h"

namespace whynan::device {

// So many blocks of the check fit a multiprocessor at once.
inline constexpr int kBlocksPerMultiprocessor = 4;

cudaError_t launch_kernels(const Job& job, Workspace* space, int most_blocks, cudaStream_t stream);

}  // namespace whynan::device
