#include "whynan/blame/rounding.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "whynan/blame/causes.h"
#include "whynan/blame/phrases.h"
#include "whynan/blame/user_terms.h"
#include "whynan/libraries/libraries.h"

namespace whynan {
namespace {

using fmt::format;

// The line that a user would change: the innermost one outside the framework.
std::string line_at(const Stack& stack) {
  if (stack.runtime == Runtime::kOnnx) return "node " + stack.name;
  const auto own = std::ranges::find_if(stack.frames, [](const Frame& frame) {
    return !Libraries::instance().has_role(LibraryRole::kFramework, frame.file, frame.function);
  });
  return own != stack.frames.end() && own->library && !stack.name.empty() ? place(own->file, own->line)
                                                                          : place(stack);
}

std::string line_at(const Journal& journal, uint32_t site) { return line_at(journal.stack_of(site)); }

std::string op_on_line(const Journal& journal, uint32_t id) {
  const Site& site = journal.site(id);
  return format("{}{} at {}", site.phase == Phase::kBackward ? "the backward of " : "", site.op,
                line_at(journal, id));
}

// The distance between neighbouring values of the type, at that size.
double spacing_at(double magnitude, const DTypeInfo& type) {
  return std::ldexp(type.epsilon, std::ilogb(std::max(magnitude, type.smallest_normal)));
}

std::string_view wider_name(DType dtype) { return info(dtype).size < 4 ? "float32" : "float64"; }

std::string harm_of(const Journal& journal, const Rounding& rounding) {
  const std::string error = percent(rounding.error);
  const std::string sink = op_on_line(journal, rounding.sink_site);
  switch (rounding.sink) {
    case RoundingSink::kResult:
      return format("the value read at {} is {} off, by rounding",
                    place(journal.stack_of(rounding.sink_site)), error);
    case RoundingSink::kLoss:
      return format("the loss is {} off, by rounding", error);
    case RoundingSink::kGradient:
      return format("a gradient is {} off, by rounding", error);
    case RoundingSink::kRanking:
      return format("rounding moves the values for {} by {} of their spread", sink, error);
    case RoundingSink::kOutcome:
      return format("rounding changes {} of the outcomes of {}", error, sink);
    case RoundingSink::kAccumulator:
      return format("a running value is {} off, by rounding", error);
    default:
      return format("a value inside the model is {} off, by rounding", error);
  }
}

Cause cause_of_rounding(const Journal& journal, const Rounding& rounding) {
  const DTypeInfo& type = info(rounding.dtype);
  const std::string_view wide = wider_name(rounding.dtype);
  const std::string held =
      format("values up to {} are held in {}, whose spacing there is {}", number(rounding.magnitude),
             type.name, number(spacing_at(rounding.magnitude, type)));
  const std::string amplifier = rounding.amplifier != 0 ? op_on_line(journal, rounding.amplifier) : "";
  switch (rounding.kind) {
    case RoundingKind::kUnderflow:
      return {"underflow",
              format("values up to {} are held in {}, which loses digits below {} and has nothing below {}",
                     number(rounding.magnitude), type.name, number(type.smallest_normal),
                     number(spacing_at(0, type))),
              journal.site(rounding.site).phase == Phase::kBackward && rounding.dtype == DType::kFloat16
                  ? "scale the loss, as a GradScaler does, or use bfloat16"
                  : format("scale the values up first, or compute this in {}", wide)};
    case RoundingKind::kOverflow:
      return {"overflow",
              format("values up to {} pass {}'s limit of {}, and the infinity later gives a finite number",
                     number(rounding.magnitude), type.name, number(type.largest)),
              format("scale the inputs down, or compute this in {}", wide)};
    case RoundingKind::kCancellation:
      return {"cancellation", format("{}; {} then takes away nearly all but that error", held, amplifier),
              format("subtract the common part before anything is rounded, or compute this in {} up to the "
                     "subtraction",
                     wide)};
    case RoundingKind::kAccumulation:
      return {"lost-precision", held + ", so a little of each term is lost, again and again",
              format("keep the running value in {}", wide)};
    case RoundingKind::kUpdates:
      return {"update-rounded-away", held + ", so small updates are lost",
              format("keep the weights in {}, and cast them for the pass, as autocast does", wide)};
    case RoundingKind::kInsideOp:
      return {"lost-precision",
              format("its inputs are right, and it loses the digits inside, in {}", type.name),
              format("run this op in {}", wide)};
    default:
      return {"lost-precision", amplifier.empty() ? held : format("{}; {} amplifies that", held, amplifier),
              format("compute this in {}, and cast after {}", wide,
                     amplifier.empty() ? "its last use" : journal.site(rounding.amplifier).op)};
  }
}

std::string experiment_of(const Journal& journal, const Rounding& rounding) {
  std::vector<std::string> lines{journal.stack_of(rounding.site).runtime == Runtime::kOnnx ? "this node"
                                                                                           : "this line"};
  for (const uint32_t site : rounding.other_sites) lines.push_back(line_at(journal, site));
  return format("with only {} in {}, the error falls from {} to {}", fmt::join(lines, " and "),
                wider_name(rounding.dtype), percent(rounding.error), percent(rounding.error_after));
}

Finding finding_of(const Journal& journal, const Rounding& rounding) {
  const Site& site = journal.site(rounding.site);
  Cause cause = cause_of_rounding(journal, rounding);
  // At any other sink, the program may never come to use what is wrong.
  const bool is_result = rounding.sink == RoundingSink::kResult || rounding.sink == RoundingSink::kLoss;
  return {.severity = is_result ? Severity::kFault : Severity::kWarning,
          .cause = std::move(cause.name),
          .op = site.op.empty() ? std::string(kUnknownOp) : site.op,
          .phase = rounding.kind == RoundingKind::kUpdates ? Phase::kOptimizer : site.phase,
          .step = journal.progress.trains ? rounding.step : std::nullopt,
          .rank = journal.process.rank,
          .stack = journal.stack_of(rounding.site),
          .harm = harm_of(journal, rounding),
          .explanation = std::move(cause.explanation),
          .fix = std::move(cause.fix),
          .birth = {.dtype = rounding.dtype, .detail = BirthDetail::kFlag},
          .ranks = {journal.process.rank},
          .error = RoundingError{rounding.error, rounding.error_after, experiment_of(journal, rounding)}};
}

}  // namespace

std::string module_name(const Journal& journal, uint32_t site) {
  const Stack& stack = journal.stack_of(site);
  if (stack.name.empty()) return line_at(journal, site);
  return stack.module();
}

std::vector<ModuleError> module_errors(const Trace& trace) {
  std::vector<ModuleError> errors;
  double worst = -1;
  for (const auto& [process, journal] : trace.journals) {
    for (const RoundingProfile& profile : journal.rounding_profiles) {
      if (profile.as != DType::kUnknown || profile.error <= worst) continue;
      worst = profile.error;
      errors.clear();
      for (const SiteError& module : profile.modules)
        errors.push_back({module_name(journal, module.site), journal.site(module.site).phase, module.error});
    }
  }
  return errors;
}

void add_roundings(const Trace& trace, uint64_t since, Report& report) {
  // A NaN or an overflow makes errors of its own.
  const bool has_fault = !report.findings.empty() && report.findings.front().severity == Severity::kFault;
  std::set<std::string> told;
  for (const Finding& finding : report.findings) told.insert(line_at(finding.stack));
  std::map<std::string, size_t> by_line;
  report.module_errors = module_errors(trace);
  for (const auto& [process, journal] : trace.journals) {
    for (const Rounding& rounding : journal.roundings) {
      if (has_fault || rounding.sequence < since || told.contains(line_at(journal, rounding.site))) continue;
      Finding finding = finding_of(journal, rounding);
      finding.chart_step = chart_step_of(journal, finding.step);
      const auto [entry, is_new] =
          by_line.try_emplace(line_at(journal, rounding.site), report.findings.size());
      if (is_new) report.findings.push_back(finding);
      Finding& known = report.findings[entry->second];
      std::vector<int64_t> ranks = known.ranks;
      if (std::ranges::count(ranks, finding.rank) == 0)
        ranks.insert(std::ranges::upper_bound(ranks, finding.rank), finding.rank);
      if (finding.severity > known.severity) known = std::move(finding);
      known.ranks = std::move(ranks);
    }
  }
  std::ranges::stable_sort(report.findings, std::greater(), &Finding::severity);
}

}  // namespace whynan
