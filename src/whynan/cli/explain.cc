#include "whynan/analysis/verdict.h"
#include "whynan/cli/commands.h"
#include "whynan/formats/import/import.h"

namespace whynan::cli {

int explain(const ExplainOptions& options) {
  Trace trace = open_job({options.paths.begin(), options.paths.end()});
  return deliver(analyse(trace, {.has_all_machines = true}), options.output, stdout);
}

}  // namespace whynan::cli
