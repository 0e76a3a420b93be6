// The output folder of a job that was not watched: each part is a file, or a record of an event file.

#include "fuzz/commands.h"
#include "fuzz/targets.h"
#include "whynan/post_mortem/post_mortem.h"

namespace whynan::fuzz {

void fuzz_job_output(const Input& input) {
  const std::filesystem::path folder = write_files(
      input, [](const Part& part) { return part.name.ends_with("tfevents") ? as_record(part) : part.bytes; });
  unless_refused([&] { render(explain_job_output({&folder, 1})); });
  unless_refused([&] { render(scan_in_order({&folder, 1})); });
}

}  // namespace whynan::fuzz
