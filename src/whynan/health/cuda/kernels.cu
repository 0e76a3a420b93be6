#include <algorithm>
#include <cub/block/block_reduce.cuh>

#include "whynan/health/cuda/kernels.h"
#include "whynan/health/device/blocks.h"

namespace whynan::device {
namespace {

struct Merge {
  template <class T>
  __device__ T operator()(const T& a, const T& b) const {
    return merge(a, b);
  }
};

// See blocks.h.
struct CudaBlock {
  static constexpr int kThreads = 256;

  __device__ bool leads() const { return threadIdx.x == 0; }

  template <class Work>
  __device__ auto reduce(const Work& work) const {
    return merge_all(work(static_cast<int>(threadIdx.x)));
  }

  __device__ bool agree(bool flag) const { return __syncthreads_or(leads() && flag) != 0; }

  __device__ bool is_last(uint32_t& counter, int arrivals) const {
    __threadfence();
    __syncthreads();
    bool is_last = false;
    if (leads()) {
      // It wraps to 0, ready for the next launch.
      const auto last = static_cast<uint32_t>(arrivals - 1);
      is_last = atomicInc(&counter, last) == last;
      __threadfence();
    }
    return agree(is_last);
  }

  __device__ void raise(uint64_t& cell, uint64_t value) const {
    if (*static_cast<volatile uint64_t*>(&cell) < value)
      atomicMax(reinterpret_cast<unsigned long long*>(&cell), value);
  }

  __device__ void publish() const { __threadfence_system(); }

 private:
  template <class T>
  __device__ T merge_all(T value) const {
    using Reduce = cub::BlockReduce<T, kThreads>;
    __shared__ typename Reduce::TempStorage scratch;
    const T total = Reduce(scratch).Reduce(value, Merge());
    __syncthreads();  // before the scratch is used again
    return total;
  }
};

template <bool kSummarizes>
__global__ __launch_bounds__(CudaBlock::kThreads,
                             kSummarizes
                                 ? 2
                                 : kBlocksPerMultiprocessor) void scan_kernel(const __grid_constant__ Job job,
                                                                              Workspace* space) {
  CudaBlock block;
  scan_block<kSummarizes>(block, job, *space, static_cast<int>(blockIdx.x));
}

// With few blocks, since it nearly always has nothing to do.
__global__ __launch_bounds__(CudaBlock::kThreads, 2) void examine_kernel(const __grid_constant__ Job job,
                                                                         Workspace* space) {
  CudaBlock block;
  const int blocks = job.blocks(kExamining, job.part_count);
  for (auto index = static_cast<int>(blockIdx.x); index < blocks; index += static_cast<int>(gridDim.x))
    examine_block(block, job, *space, index);
}

}  // namespace

cudaError_t launch_kernels(const Job& job, Workspace* space, int most_blocks, cudaStream_t stream) {
  void* arguments[] = {const_cast<Job*>(&job), &space};
  const auto launch = [&](void (*kernel)(Job, Workspace*), int blocks) {
    if (blocks == 0) return cudaSuccess;
    return cudaLaunchKernel(kernel, dim3(blocks), dim3(CudaBlock::kThreads), arguments, 0, stream);
  };
  const cudaError_t status =
      launch(job.summarizes ? scan_kernel<true> : scan_kernel<false>, job.blocks(kScanning, job.part_count));
  if (status != cudaSuccess) return status;
  return launch(examine_kernel, std::min(most_blocks / 2, job.blocks(kExamining, job.part_count)));
}

}  // namespace whynan::device
