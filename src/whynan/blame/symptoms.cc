#include "whynan/blame/symptoms.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "whynan/base/thresholds.h"
#include "whynan/blame/causes.h"
#include "whynan/blame/phrases.h"
#include "whynan/blame/replicas.h"
#include "whynan/blame/user_terms.h"

namespace whynan {
namespace {

using fmt::format;

struct Wording {
  std::string harm;
  Cause cause;
  std::string experiment;
};

// "fc.weight", or "fc.weight and 3 more of 26 parameters"
std::string those_affected(const Symptom& symptom) {
  if (symptom.affected <= 1) return symptom.name;
  return format("{} and {} more of {}", symptom.name, grouped(symptom.affected - 1),
                counted(symptom.parameters, "parameter"));
}

std::string times(double factor) {
  return std::abs(factor) < 1e15 ? grouped(std::llround(factor)) : number(factor);
}

Wording too_large(const Symptom& symptom) {
  return {
      format("updates to {} are far larger than the rate allows", those_affected(symptom)),
      {"update-too-large",
       format("one moved a weight by {}, which is {} times the rate of {}; an adaptive step is that large "
              "only if its second moment has been rounded to about 0",
              number(symptom.found), times(symptom.found / symptom.usual), number(symptom.usual)),
       symptom.dtype == DType::kFloat16
           ? "keep the weights and the optimizer's state in float32, and run the pass under autocast"
           : "keep the optimizer's second moment in float32, or round it up and never to 0"}};
}

Wording rounded_away(const Symptom& symptom) {
  const std::string_view type = info(symptom.dtype).name;
  return {format("updates to {} are lost in {}", those_affected(symptom), type),
          {"update-rounded-away",
           format("its steps are about {}, where the spacing of {} is {}, so {} of their sum is rounded away",
                  number(symptom.usual), type, number(symptom.found), percent(symptom.after)),
           info(symptom.dtype).size < 4
               ? "keep the weights in float32 and run the pass under autocast, or use an optimizer with "
                 "Kahan sums or stochastic rounding"
               : "raise the rate, or scale the parameter so that it is nearer 1"}};
}

Wording never_updated(const Symptom& symptom) {
  constexpr std::string_view kOrFreeze = "; if it is meant to stay fixed, call requires_grad_(False) on it";
  const auto with = [&](std::string why, std::string fix) {
    return Wording{
        format("{} {} never updated", those_affected(symptom), symptom.affected > 1 ? "are" : "is"),
        {"never-updated", std::move(why), std::move(fix)}};
  };
  switch (symptom.reason) {
    case SymptomReason::kNoOptimizer:
      return with("it gets a gradient, and no optimizer has it",
                  format("make the optimizer last, from all the parameters{}", kOrFreeze));
    case SymptomReason::kCutOff:
      return with(
          "the loss depends on it, but by a way that passes no gradient back",
          format(
              "look for a detach, a no_grad, rounding, or a checkpoint with use_reentrant=True whose inputs "
              "need no gradient{}",
              kOrFreeze));
    case SymptomReason::kZeroStart:
      return with("it and the next parameter are all 0, so neither gives the other a gradient",
                  "start all but the last of them with random values");
    case SymptomReason::kNoStep:
      return with("it gets a gradient, and its optimizer never steps with one",
                  "call the optimizer's step after backward, and clear the gradients only after that");
    default:
      return symptom.found == 0 ? with("every gradient is 0 when the optimizer steps",
                                       "clear the gradients after the step, and not before it")
                                : with("the optimizer steps with gradients, and no weight moves",
                                       "check that the rate is above 0, and that its schedule is stepped");
  }
}

Wording spike(const Symptom& symptom, int64_t step) {
  const std::string rows =
      format("row{} {}", symptom.rows.size() > 1 ? "s" : "", fmt::join(symptom.rows, ", "));
  const std::string items = symptom.dataset_indices.empty()
                                ? ""
                                : format(" (dataset indices {})", fmt::join(symptom.dataset_indices, ", "));
  const bool is_batch =
      symptom.reason == SymptomReason::kBatch || symptom.reason == SymptomReason::kSwampedState;
  const std::string source = !symptom.rows.empty() ? format("it came from {} of the batch{}; ", rows, items)
                             : is_batch            ? "it came from that step's batch; "
                             : symptom.reason == SymptomReason::kUpdate
                                 ? "the update before it had made the weights worse; "
                                 : "";
  const std::string harm = symptom.reason == SymptomReason::kSwampedState
                               ? format(
                                     "its gradient has filled the optimizer's second moment, which shrinks "
                                     "about the next {} steps",
                                     times(symptom.after))
                               : format("the loss then stayed near {}", number(symptom.after));
  return {
      format("the loss jumped from {} to {} at step {}", number(symptom.usual), number(symptom.found), step),
      {"loss-spike", source + harm,
       is_batch ? "mend or leave out that data, and clip the gradient's norm"
                : "lower the rate, or Adam's second beta, and clip the gradient's norm"},
      symptom.rows.empty() ? ""
                           : format("without {}, the last layer's gradient falls from {} to {}", rows,
                                    number(symptom.gradient), number(symptom.gradient_without_rows))};
}

Wording divergence(const Symptom& symptom, int64_t step) {
  const bool is_stale = symptom.reason == SymptomReason::kStaleGradients;
  return {
      format("the loss has risen from {} to {}, since step {}", number(symptom.usual), number(symptom.after),
             step),
      {"divergence",
       is_stale ? "the gradients are not cleared between steps, so each update applies the earlier ones again"
       : symptom.reason == SymptomReason::kUpdate
           ? format("the updates have made the weights worse, and it was {} at its highest",
                    number(symptom.found))
           : format("it was {} at its highest, and has not come back", number(symptom.found)),
       is_stale ? "clear the gradients at every step"
                : "lower the rate, warm it up, and clip the gradient's norm; check the sign of the loss"},
      symptom.reason == SymptomReason::kUnknown
          ? ""
          : "on the same batches, the loss falls along the way back to the earlier weights"};
}

Wording drifted(const ReplicaDrift& drift) {
  return {
      format("{} {} between ranks", those_affected(drift.symptom),
             drift.symptom.affected > 1 ? "differ" : "differs"),
      {"replica-drift",
       drift.shares_gradients
           ? "the ranks have the same gradients, so they began with other weights or apply them differently"
           : "each rank steps with a gradient of its own",
       drift.shares_gradients
           ? "broadcast the weights before training, and give every rank the same rate and steps"
           : "run the pass through the DistributedDataParallel wrapper, or average every gradient, and "
             "change none on only some ranks"}};
}

Finding finding_with(const Journal& journal, const Symptom& symptom, Wording wording) {
  const Site& site = journal.site(symptom.site);
  Finding finding{.severity = Severity::kWarning,
                  .cause = std::move(wording.cause.name),
                  .op = site.op.empty() ? "step" : site.op,
                  .phase = site.op == "backward" ? Phase::kForward : Phase::kOptimizer,
                  .step = symptom.step,
                  .rank = journal.process.rank,
                  .stack = journal.stack_of(symptom.site),
                  .harm = std::move(wording.harm),
                  .explanation = std::move(wording.cause.explanation),
                  .fix = std::move(wording.cause.fix),
                  .birth = {.dtype = symptom.dtype, .detail = BirthDetail::kFlag},
                  .ranks = {journal.process.rank},
                  .chart_step = chart_step_of(journal, symptom.step),
                  .is_of_training = true,
                  .experiment = std::move(wording.experiment),
                  .rows = symptom.rows,
                  .dataset_indices = symptom.dataset_indices};
  finding.stack.name = symptom.name;
  return finding;
}

// Says which op, and which layer, first left the range of the steps before.
void add_first_movers(Trace& trace, const std::string& process, Finding& finding) {
  constexpr int64_t kStepsBefore = 30;
  const int64_t step = finding.step.value_or(0);
  const Journal journal = unabridged(trace, process);
  std::unordered_map<uint32_t, double> usual;
  std::vector<std::string> movers;
  read_events(trace, process, [&](const Record& record) {
    const auto* event = std::get_if<Event>(&record);
    if (event == nullptr || event->step.value_or(0) < step - kStepsBefore) return true;
    if (event->step > step || event->outputs.empty()) return event->step <= step;
    const Output& output = event->outputs[0];
    if (!is_inexact(output.dtype) || !output.health.knows(Health::kLargest)) return true;
    double& largest = usual[event->site];
    if (event->step < step) largest = std::max(largest, output.health.largest);
    const Site& site = journal.site(event->site);
    if (largest == 0 || output.health.largest < threshold::kLeftRange * largest ||
        site.phase == Phase::kOptimizer)
      return true;
    const Stack& stack = journal.stack_of(event->site);
    if (!movers.empty() && stack.name.empty()) return true;
    movers.push_back(format("{}{}{} at {}, from {} to {}",
                            site.phase == Phase::kBackward ? "the backward of " : "", site.op,
                            stack.name.empty() ? "" : " in " + stack.module(), model_place(stack),
                            number(largest), number(output.health.largest)));
    return stack.name.empty();
  });
  if (!movers.empty())
    finding.explanation +=
        format("; the first values to grow were those of {}", fmt::join(movers, ", and then of "));
}

}  // namespace

std::optional<Finding> finding_of(const Journal& journal, const Symptom& symptom) {
  switch (symptom.kind) {
    case SymptomKind::kUpdateTooLarge:
      return finding_with(journal, symptom, too_large(symptom));
    case SymptomKind::kUpdateRoundedAway:
      return finding_with(journal, symptom, rounded_away(symptom));
    case SymptomKind::kNeverUpdated:
      return finding_with(journal, symptom, never_updated(symptom));
    case SymptomKind::kLossSpike:
      return finding_with(journal, symptom, spike(symptom, shown_step(journal, symptom.step)));
    case SymptomKind::kDivergence:
      return finding_with(journal, symptom, divergence(symptom, shown_step(journal, symptom.step)));
    default:
      return std::nullopt;
  }
}

void add_symptoms(Trace& trace, const AnalysisOptions& options, std::vector<Finding>& findings) {
  // A NaN or uninitialised memory explains whatever the training then does.
  if (!findings.empty() && findings[0].severity == Severity::kFault && !findings[0].error) return;
  struct Witness {
    const std::string* process;
    const Journal* journal;
    const Symptom* symptom;
  };
  std::map<SymptomKind, std::vector<Witness>> by_kind;
  for (const auto& [process, journal] : trace.journals) {
    for (const auto& [key, symptom] : journal.symptoms) {
      if (symptom.sequence >= options.since) by_kind[symptom.kind].push_back({&process, &journal, &symptom});
    }
  }
  std::map<SymptomKind, Finding> found;
  bool is_exploding = false;
  for (const auto& [kind, witnesses] : by_kind) {
    // Of the ranks whose loss jumped, the one with the guilty batch has it first, and highest.
    const Witness& first = *std::ranges::min_element(witnesses, {}, [](const Witness& one) {
      return std::tuple(one.symptom->step, -one.symptom->found, one.journal->process.rank);
    });
    std::optional<Finding> finding = finding_of(*first.journal, *first.symptom);
    if (!finding) continue;
    if (kind == SymptomKind::kDivergence)
      is_exploding = first.symptom->found > threshold::kExplosion * first.symptom->after;
    std::set<int64_t> ranks;
    for (const Witness& one : witnesses) {
      if (kind != SymptomKind::kLossSpike || one.symptom->step == first.symptom->step)
        ranks.insert(one.journal->process.rank);
    }
    finding->ranks.assign(ranks.begin(), ranks.end());
    if (kind == SymptomKind::kLossSpike && !options.live) add_first_movers(trace, *first.process, *finding);
    found[kind] = std::move(*finding);
  }
  if (const std::optional<ReplicaDrift> drift = find_drift(trace)) {
    Finding& finding = found[SymptomKind::kReplicaDrift];
    finding = finding_with(*drift->journal, drift->symptom, drifted(*drift));
    finding.ranks = drift->ranks;
  }

  // The shadow sees bad updates too, and its experiment shows that they have spoilt a result.
  for (const SymptomKind kind : {SymptomKind::kUpdateTooLarge, SymptomKind::kUpdateRoundedAway}) {
    if (!found.contains(kind)) continue;
    std::erase_if(findings, [&, &own = found.at(kind)](const Finding& other) {
      if (!other.error || other.phase != Phase::kOptimizer) return false;
      own.severity = std::max(own.severity, other.severity);
      own.stack.frames = other.stack.frames;
      own.error = other.error;
      return true;
    });
  }
  if (found.contains(SymptomKind::kUpdateTooLarge) && found.contains(SymptomKind::kDivergence))
    found.at(SymptomKind::kUpdateTooLarge).severity = Severity::kFault;
  // A forecast says less than what has happened already, unless that is the very growth that it tells of.
  const auto is_forecast = [](const Finding& other) { return other.growth.has_value(); };
  if (is_exploding && std::ranges::any_of(findings, is_forecast)) found.erase(SymptomKind::kDivergence);
  for (auto& [kind, finding] : found)
    findings.insert(std::ranges::find_if(findings, is_forecast), std::move(finding));
  std::ranges::stable_sort(findings, std::greater(), &Finding::severity);
}

}  // namespace whynan
