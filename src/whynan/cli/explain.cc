#include "whynan/analysis/precision.h"
#include "whynan/analysis/verdict.h"
#include "whynan/cli/commands.h"
#include "whynan/formats/import/import.h"

namespace whynan::cli {

int explain(const ExplainOptions& options) {
  Trace trace = open_job({options.paths.begin(), options.paths.end()});
  Report report = analyse(trace, {.has_all_machines = true});
  if (const std::optional<DType> target = dtype_named(options.as)) {
    const size_t known_damage = trace.damage.size();
    PrecisionAdvice advice = advise_precision(trace, *target);
    report.unwatched.insert(report.unwatched.end(),
                            trace.damage.begin() + static_cast<ptrdiff_t>(known_damage), trace.damage.end());
    if (report.thinned_events > 0)
      report.unwatched.push_back({"the fit of " + options.as + " in thinned events", report.thinned_events});
    if (advice.fits.empty()) {
      report.unwatched.push_back({"the fit of " + options.as + ": no magnitudes were recorded", 1});
    } else {
      report.precision = std::make_shared<PrecisionAdvice>(std::move(advice));
    }
  }
  return deliver(report, options.output, stdout);
}

}  // namespace whynan::cli
