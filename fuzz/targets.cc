#include "fuzz/targets.h"

#include <fmt/core.h>

#include <map>

namespace whynan::fuzz {

Target target_named(std::string_view name) {
  // Those that share a function differ in their seeds, and so each format gets its own time.
  static const std::map<std::string_view, Target> kTargets = {
      {"dumps", fuzz_dumps},
      {"events", fuzz_events},
      {"gguf", fuzz_weight_files},
      {"grpc", fuzz_grpc},
      {"job_output", fuzz_job_output},
      {"numpy", fuzz_weight_files},
      {"onnx", fuzz_onnx},
      {"safetensors", fuzz_weight_files},
      {"text", fuzz_text},
      {"tf_checkpoint", fuzz_tf_checkpoint},
      {"tf_graph", fuzz_tf_graph},
      {"torch", fuzz_zip_members},
      {"trace", fuzz_trace},
  };
  const auto found = kTargets.find(name);
  if (found == kTargets.end()) throw Error(fmt::format("no fuzz target is named \"{}\"", name));
  return found->second;
}

}  // namespace whynan::fuzz
