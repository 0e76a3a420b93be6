// TFRecord frames, and TensorBoard's events with their tensors.

#include "fuzz/targets.h"
#include "whynan/debug_ops/ops.h"
#include "whynan/formats/tensorboard/event_file.h"
#include "whynan/formats/tensorflow/graph_def.h"

namespace whynan::fuzz {
namespace {

void use_event(const tf::Event& event, const std::vector<tf::SummaryValue>& values) {
  tf::tags_of(event.summary);
  tf::outline_of(event.graph_def);
  for (const tf::SummaryValue& value : values) {
    if (!value.tensor) continue;
    unless_argument_refused([&] { tfdbg::numeric_summary(*value.tensor); });
  }
}

}  // namespace

void fuzz_events(const Input& input) {
  std::string file;
  for (const Part& part : input) file += part.name == "unframed" ? part.bytes : as_record(part);
  unless_refused([&] { summary::read_events(write_files({{"events", file}}) / "events", use_event); });
}

}  // namespace whynan::fuzz
