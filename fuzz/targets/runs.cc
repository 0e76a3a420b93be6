// Traces and dumps: each part is a file, or one record of a file.

#include "fuzz/commands.h"
#include "fuzz/targets.h"

namespace whynan::fuzz {

void fuzz_trace(const Input& input) {
  const auto wrap = [](const Part& part) {
    return part.name.ends_with(".running") ? part.bytes : as_record(part);
  };
  use_run(write_files(input, wrap), input);
}

// A v1 dump has a file for each tensor. The code that the server keeps beside it is records, as a v2 dump is.
void fuzz_dumps(const Input& input) {
  const auto wrap = [](const Part& part) {
    const bool is_record = part.name.starts_with("code/") || part.name.starts_with("tfdbg_events");
    return is_record ? as_record(part) : part.bytes;
  };
  use_run(write_files(input, wrap), input);
}

}  // namespace whynan::fuzz
