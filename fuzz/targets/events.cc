// TFRecord frames, TensorBoard's events and the records of a v2 dump, each with its tensors. A whole dump is
// too slow to run for the rare shapes of one record to come up.

#include "fuzz/targets.h"
#include "whynan/debug_ops/ops.h"
#include "whynan/formats/tensorboard/event_file.h"
#include "whynan/formats/tensorflow/graph_def.h"
#include "whynan/formats/tfdbg/summary_vectors.h"
#include "whynan/formats/tfdbg/v2_records.h"

namespace whynan::fuzz {
namespace {

void use_tensor(const tf::Tensor& tensor, tfdbg::Mode mode = {}) {
  unless_argument_refused([&] { tfdbg::numeric_summary(tensor); });
  unless_refused([&] {
    tfdbg::Reading reading;
    if (mode == tfdbg::Mode{}) reading = tfdbg::read_v1_summary(tensor);
    tfdbg::read_v2_summary(mode, tensor, reading);
  });
}

void use_event(const tf::Event& event, const std::vector<tf::SummaryValue>& values) {
  tf::tags_of(event.summary);
  tf::outline_of(event.graph_def);
  for (const tf::SummaryValue& value : values) {
    if (value.tensor) use_tensor(*value.tensor);
  }
}

template <class Record>
Record decoded(std::string_view event) {
  Record record;
  tfdbg::decode(event, record);
  return record;
}

void use_dump_record(std::string_view event) {
  const auto execution = decoded<tfdbg::Execution>(event);
  for (const tf::Tensor& tensor : execution.tensors) use_tensor(tensor, execution.mode);
  const auto trace = decoded<tfdbg::GraphTrace>(event);
  use_tensor(trace.tensor, trace.mode);
  decoded<tfdbg::GraphOp>(event);
  decoded<tfdbg::SourceFile>(event);
  decoded<tfdbg::StackFrame>(event);
}

}  // namespace

void fuzz_events(const Input& input) {
  std::string file;
  for (const Part& part : input) {
    if (part.name == "record") {
      unless_refused([&] { use_dump_record(part.bytes); });
    } else {
      file += part.name == "unframed" ? part.bytes : as_record(part);
    }
  }
  if (file.empty()) return;
  unless_refused([&] { summary::read_events(write_files({{"events", file}}) / "events", use_event); });
}

}  // namespace whynan::fuzz
