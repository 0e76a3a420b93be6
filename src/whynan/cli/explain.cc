#include "whynan/analysis/verdict.h"
#include "whynan/cli/commands.h"
#include "whynan/trace/run_folder.h"

namespace whynan::cli {

int explain(const ExplainOptions& options) {
  Trace trace = read_trace(latest_run(options.path));
  return deliver(analyse(trace), options.output, stdout);
}

}  // namespace whynan::cli
