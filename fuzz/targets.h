#pragma once

#include "fuzz/input.h"
#include "whynan/base/error.h"

// A target gives an input to one family of parsers, and uses what they read as the commands do.
namespace whynan::fuzz {

using Target = void (*)(const Input&);

void fuzz_dumps(const Input& input);
void fuzz_events(const Input& input);
void fuzz_grpc(const Input& input);
void fuzz_job_output(const Input& input);
void fuzz_onnx(const Input& input);
void fuzz_text(const Input& input);
void fuzz_tf_checkpoint(const Input& input);
void fuzz_tf_graph(const Input& input);
void fuzz_trace(const Input& input);
void fuzz_weight_files(const Input& input);
void fuzz_zip_members(const Input& input);

// Throws Error if there is none.
Target target_named(std::string_view name);

// An Error is a clean refusal. Any other exception is a finding, and is left to end the process.
template <class Work>
void unless_refused(Work work) {
  try {
    work();
  } catch (const Error&) {
  }
}

// For the functions that refuse a user's argument with std::invalid_argument.
template <class Work>
void unless_argument_refused(Work work) {
  try {
    unless_refused(work);
  } catch (const std::invalid_argument&) {
  }
}

}  // namespace whynan::fuzz
