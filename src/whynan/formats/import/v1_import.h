#pragma once

#include <memory>
#include <span>

#include "whynan/formats/tfdbg/v1_dump.h"
#include "whynan/trace/reader.h"

namespace whynan::tfdbg {

class V1Import;

// Imports a v1 dump piece by piece as it is written, so that a run costs the same however many came before.
class GrowingDump {
 public:
  GrowingDump(const std::filesystem::path& folder, int64_t rank);
  ~GrowingDump();

  // Call it when kCodeFolder has grown, before adding the graphs that it describes.
  void read_code();
  void add_graphs(std::span<const DumpedGraph> graphs);
  void begin_run(const CoreMetadata& run);
  void add_tensors(std::span<const DumpedTensor> tensors);
  void end_run();

  // Nothing, unless a non-finite value has reached a sink since the last call.
  std::optional<Trace> trace_if_new_harm();

 private:
  Trace trace_;
  std::unique_ptr<V1Import> import_;
  size_t sinks_told_ = 0;
};

}  // namespace whynan::tfdbg
