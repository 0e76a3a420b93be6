#pragma once

#include <array>

#include "whynan/formats/tensorflow/tensor.h"

// The payloads of a DebugEvent, the record of tfdbg's second version. Times are in seconds since 1970.
namespace whynan::tfdbg {

// TensorFlow's TensorDebugMode.
enum class Mode : int32_t {
  kUnspecified = 0,
  kNoTensor = 1,
  kCurtHealth = 2,
  kConciseHealth = 3,
  kFullHealth = 4,
  kShape = 5,
  kFullTensor = 7,
  kReduceInfNanThreeSlots = 8,
};

struct Metadata {
  double wall_time = 0;
  std::string tensorflow_version;
  std::string file_version = "debug.Event:1";
  std::string run_id;
};

struct SourceFile {
  double wall_time = 0;
  std::string path;
  std::string host;
  std::vector<std::string> lines;
};

struct StackFrame {
  double wall_time = 0;
  std::string id;
  int64_t file_index = 0;  // among the source files
  int64_t line = 0;
  std::string function;
};

struct DebuggedDevice {
  double wall_time = 0;
  std::string name;
  int64_t id = 0;
};

struct DebuggedGraph {
  double wall_time = 0;
  std::string id;
  std::string name;
  std::string outer_id;
};

// The next three are many, so they borrow their text.

struct GraphOp {
  double wall_time = 0;
  std::string_view type;
  std::string_view name;
  std::string_view graph_name;
  std::string_view graph_id;
  std::string_view device;
  std::vector<std::string_view> inputs;  // "node:slot"
  std::vector<int64_t> output_ids;
  std::string_view host;
  std::vector<std::string_view> frame_ids;  // outermost first
};

// One eager op, or one whole call of a function.
struct Execution {
  double wall_time = 0;
  std::string_view type;
  std::string_view graph_id;
  std::vector<int64_t> input_ids;
  std::vector<int64_t> output_ids;
  std::vector<int64_t> output_device_ids;
  Mode mode = Mode::kUnspecified;
  std::vector<tf::Tensor> tensors;  // as `mode` says; a filtered output has none
  std::string_view host;
  std::vector<std::string_view> frame_ids;
};

// An Execution as it is read with its host and frames left in their bytes. Those are most of its size, and
// they repeat.
struct BriefExecution : Execution {
  std::string_view location;

  // Throws Error.
  [[nodiscard]] std::vector<std::string_view> decode_frame_ids() const;
};

// One tensor inside a graph.
struct GraphTrace {
  double wall_time = 0;
  std::string_view graph_id;
  std::string_view op_name;
  int64_t slot = 0;
  Mode mode = Mode::kUnspecified;
  tf::Tensor tensor;
  std::string_view device;
};

enum class SetFile : uint8_t { kMetadata, kSourceFiles, kStackFrames, kGraphs, kExecution, kTraces };
inline constexpr std::array<std::string_view, 6> kSuffixes = {
    ".metadata", ".source_files", ".stack_frames", ".graphs", ".execution", ".graph_execution_traces"};

// A serialized DebugEvent, and the file that it belongs in.
struct EncodedRecord {
  SetFile file;
  std::string bytes;
  std::string_view borrowed_end;  // a trace's numbers, which may be many
};
EncodedRecord encode(const Metadata& record);
EncodedRecord encode(const SourceFile& record);
EncodedRecord encode(const StackFrame& record);
EncodedRecord encode(const DebuggedDevice& record);
EncodedRecord encode(const DebuggedGraph& record);
EncodedRecord encode(const GraphOp& record);
EncodedRecord encode(const Execution& record);
EncodedRecord encode(const GraphTrace& record);

// Each returns false for a DebugEvent with another payload, reuses the memory of `record`, and throws Error.
bool decode(std::string_view event, Metadata& record);
bool decode(std::string_view event, SourceFile& record);
bool decode(std::string_view event, StackFrame& record);
bool decode(std::string_view event, DebuggedDevice& record);
bool decode(std::string_view event, DebuggedGraph& record);
bool decode(std::string_view event, GraphOp& record);
bool decode(std::string_view event, Execution& record);
bool decode(std::string_view event, BriefExecution& record);
bool decode(std::string_view event, GraphTrace& record);

}  // namespace whynan::tfdbg
