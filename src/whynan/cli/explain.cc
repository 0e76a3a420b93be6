#include "whynan/analysis/verdict.h"
#include "whynan/cli/commands.h"
#include "whynan/formats/import/import.h"

namespace whynan::cli {

int explain(const ExplainOptions& options) {
  Trace trace = open_trace(options.path);
  return deliver(analyse(trace), options.output, stdout);
}

}  // namespace whynan::cli
