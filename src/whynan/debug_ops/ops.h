#pragma once

#include <limits>
#include <span>

#include "whynan/debug_ops/sinks.h"
#include "whynan/formats/tfdbg/v2_writer.h"
#include "whynan/health/scan.h"

// TensorFlow's debug ops; docs/tfdbg.md lists the differences. A bad argument is std::invalid_argument, and a
// failed write is WriteError.
namespace whynan::tfdbg {

// The attributes that the three publishing ops share.
struct Watch {
  std::string tensor_name = "tensor:0";
  std::string device{kDefaultDevice};
  std::vector<std::shared_ptr<DebugSink>> sinks;
  bool gated = false;  // the op then does nothing, and returns shape [0], unless a sink is open for it
};

// The result borrows from `input`.
tf::Tensor identity(const tf::Tensor& input, const Watch& watch = {});
tf::Tensor nan_count(const tf::Tensor& input, const Watch& watch = {}, const ScanOptions& scan = {});

struct SummaryOptions {
  float lower_bound = -std::numeric_limits<float>::infinity();
  float upper_bound = std::numeric_limits<float>::infinity();
  bool mute_if_healthy = false;
};
tf::Tensor numeric_summary(const tf::Tensor& input, const SummaryOptions& options = {},
                           const Watch& watch = {}, const ScanOptions& scan = {});

tf::Tensor numeric_summary_v2(const tf::Tensor& input, Mode mode, int64_t tensor_id = -1,
                              DType output_dtype = DType::kFloat32, const ScanOptions& scan = {});
// The same for a tensor that may be on a GPU. It waits for the result.
tf::Tensor numeric_summary_v2(const TensorView& input, Mode mode, int64_t tensor_id = -1,
                              DType output_dtype = DType::kFloat32, const ScanOptions& scan = {});
// Does not wait: `output` is device memory with room for 11 values, filled in the order of `stream`, a
// cudaStream_t. Returns how many there will be.
size_t enqueue_numeric_summary_v2(const TensorView& input, Mode mode, int64_t tensor_id, DType output_dtype,
                                  void* output, void* stream);

struct TraceOptions {
  std::string context_id;
  std::string op_name;
  int64_t output_slot = -1;
  Mode mode{-1};
  std::vector<std::string> debug_urls;
  int64_t circular_buffer_size = kDefaultCircularBufferSize;
  std::string run_id;
  std::string device{kDefaultDevice};
};
// DebugIdentityV2: adds `input` as a trace to V2Writer::shared for each URL. The result borrows from it.
tf::Tensor identity_v2(const tf::Tensor& input, const TraceOptions& options);

// Whether Copy would take a snapshot of `input`. Each of `debug_ops_spec` is "DebugOp;URL;1" for a gated op,
// or ends in 0.
bool copy_is_needed(const tf::Tensor& input, std::string_view tensor_name,
                    std::span<const std::string> debug_ops_spec);
// The snapshot, or else a tensor that borrows from `input`.
tf::Tensor copy(const tf::Tensor& input, std::string_view tensor_name,
                std::span<const std::string> debug_ops_spec);

}  // namespace whynan::tfdbg
