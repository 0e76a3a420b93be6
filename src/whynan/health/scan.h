#pragma once

#include <string_view>

#include "whynan/health/health.h"
#include "whynan/tensor/tensor_view.h"

namespace whynan {

// Calls task(context, i) for every i in [0, count), each on a thread of its own if it can, and waits.
using ParallelFor = void (*)(int count, void (*task)(void* context, int index), void* context);

struct ScanOptions {
  int threads = 0;                     // at most this many; 0 for one on each usable core
  ParallelFor parallel_for = nullptr;  // the host framework's pool; null for whynan's own
  void* stream = nullptr;              // for a CUDA tensor, the cudaStream_t in whose order it is read
};

// Both read a tensor once, in place, and throw std::invalid_argument for one that they cannot read. A complex
// element counts as its two parts. For a CUDA tensor they wait for its stream, and throw Error if CUDA fails.

// Fills the fields of Health::kChecked.
Health check(const TensorView& tensor, const ScanOptions& options = {});
// Fills every field.
Health summarize(const TensorView& tensor, const ScanOptions& options = {});

// The instruction set in use: the best that the processor has, or the one that WHYNAN_ISA names. Where that
// one is not available, this and both scans throw std::invalid_argument.
std::string_view instruction_set();

}  // namespace whynan
