#include "whynan/blame/alerts.h"

#include <fmt/core.h>

#include <algorithm>

#include "whynan/base/escape_controls.h"
#include "whynan/base/thresholds.h"
#include "whynan/blame/causes.h"
#include "whynan/blame/phrases.h"
#include "whynan/blame/user_terms.h"

namespace whynan {
namespace {

using fmt::format;

std::string op_at(const std::string& op, Phase phase, const Stack& stack) {
  std::string text =
      format("{}{} at {}", phase == Phase::kBackward ? "backward of " : "", op, model_place(stack));
  if (!stack.name.empty() && !stack.frames.empty())
    text += (stack.names_node() ? ", node " : " in module ") + stack.name;
  return text;
}

std::string op_at(const Journal& journal, uint32_t site) {
  return op_at(journal.site(site).op, journal.site(site).phase, journal.stack_of(site));
}

std::string near_limit(const Journal& journal, const Alert& alert) {
  return alert.limit_step ? format("near step {}", shown_step(journal, *alert.limit_step)) : "soon";
}

Cause cause_of_alert(const Journal& journal, const Alert& alert) {
  const DTypeInfo& type = info(alert.dtype);
  const std::string where = op_at(journal, alert.site);
  const std::string change = format("from {} to {} by step {}", number(alert.from), number(alert.to),
                                    shown_step(journal, alert.step));
  const int64_t first_step = shown_step(journal, alert.first_step);
  if (alert.kind == AlertKind::kGrowth) {
    return {"steady-growth",
            format("the growth began at step {}, in {}: {}; at this rate {} passes {} first", first_step,
                   where, change, alert.limit_site == alert.site ? "it" : op_at(journal, alert.limit_site),
                   number(type.largest)),
            format("lower the learning rate, warm it up, clip the gradients, or {}",
                   type.largest < threshold::kNarrowLimit ? "compute this part in bfloat16"
                                                          : "normalise the inputs")};
  }
  if (alert.kind == AlertKind::kFallingScale) {
    return {"falling-loss-scale",
            format("it has fallen since step {}, {}{}", first_step, change,
                   alert.site == 0 ? "" : "; the last overflow was in " + where),
            "lower the learning rate, compute the part that overflows in float32, or use bfloat16"};
  }
  return {"gradient-underflow",
          format("since step {} the gradient from {} has been so small that much of it rounds to 0: its "
                 "largest value is {}, "
                 "and {} has nothing between 0 and {}",
                 first_step, where, number(alert.to), type.name, number(type.smallest_normal * type.epsilon)),
          type.size == 1 ? "scale the gradient up to the type's range before the cast"
          : alert.dtype != DType::kFloat16
              ? "find what makes the gradient vanish, such as a saturated activation"
          : journal.loss_scales.empty() ? "scale the loss, as a GradScaler does, or use bfloat16"
                                        : "raise the loss scale, or use bfloat16"};
}

std::string harm_foreseen(const Journal& journal, const Alert& alert) {
  const std::string_view type = info(alert.dtype).name;
  switch (alert.kind) {
    case AlertKind::kGrowth:
      return format("magnitudes are on course to overflow {} {}", type, near_limit(journal, alert));
    case AlertKind::kFallingScale:
      return "the loss scale is on course to fall below 1 " + near_limit(journal, alert);
    case AlertKind::kFlushedGradients:
      return format("gradients are flushing to zero in {}", type);
    default:
      return "";
  }
}

Growth growth_in(const Alert& alert) {
  return Growth{alert.first_step, alert.step, alert.from, alert.to, alert.site};
}

// Whether a run that has come to `step` has taken more than `times` the steps that were forecast.
bool is_overdue(const Alert& alert, int64_t step, double times) {
  const auto after = [&](int64_t later) {
    return static_cast<double>(later) - static_cast<double>(alert.step);
  };
  return alert.limit_step && after(step) > times * after(*alert.limit_step);
}

bool came_true(const Alert& alert, const Finding& finding) {
  if (alert.kind == AlertKind::kFlushedGradients || (finding.severity != Severity::kFault && !finding.growth))
    return false;
  return finding.birth.kind == BirthKind::kOverflow && finding.step.value_or(0) >= alert.first_step;
}

}  // namespace

std::optional<Finding> finding_of(const Journal& journal, const Alert& alert) {
  std::string harm = harm_foreseen(journal, alert);
  if (harm.empty()) return std::nullopt;
  Cause cause = cause_of_alert(journal, alert);
  const Site& site = journal.site(alert.site);
  return Finding{.severity = Severity::kWarning,
                 .cause = std::move(cause.name),
                 .op = site.op.empty() ? std::string(kUnknownOp) : site.op,
                 .phase = site.phase,
                 .step = alert.step,
                 .rank = journal.process.rank,
                 .stack = journal.stack_of(alert.site),
                 .harm = std::move(harm),
                 .explanation = std::move(cause.explanation),
                 .fix = std::move(cause.fix),
                 .birth = {.dtype = alert.dtype, .detail = BirthDetail::kFlag},
                 .growth = alert.kind == AlertKind::kGrowth ? std::optional(growth_in(alert)) : std::nullopt,
                 .chart_step = chart_step_of(journal, alert.step)};
}

void add_alerts(const Trace& trace, uint64_t since, std::vector<Finding>& findings) {
  std::map<AlertKind, std::vector<std::pair<const Journal*, const Alert*>>> by_kind;
  for (const auto& [process, journal] : trace.journals) {
    for (const Alert& alert : journal.alerts) {
      const auto foretold = [&](const Finding& finding) { return came_true(alert, finding); };
      if (alert.kind == AlertKind::kGrowth &&
          is_overdue(alert, journal.progress.steps, threshold::kForecastWithdrawal))
        continue;
      if (alert.sequence >= since && std::none_of(findings.begin(), findings.end(), foretold))
        by_kind[alert.kind].emplace_back(&journal, &alert);
    }
  }
  for (const auto& [kind, alerts] : by_kind) {
    const auto order = [](const auto& one) { return std::pair(one.second->step, one.first->process.rank); };
    const auto [journal, alert] = *std::min_element(
        alerts.begin(), alerts.end(), [&](const auto& a, const auto& b) { return order(a) < order(b); });
    std::optional<Finding> finding = finding_of(*journal, *alert);
    if (!finding) continue;
    std::set<int64_t> ranks;
    for (const auto& one : alerts) ranks.insert(one.first->process.rank);
    finding->ranks.assign(ranks.begin(), ranks.end());
    findings.push_back(std::move(*finding));
  }
}

std::optional<Growth> foretold_growth(const Journal& journal, int64_t step) {
  for (const Alert& alert : journal.alerts) {
    if (alert.kind != AlertKind::kGrowth || !alert.limit_step || step < alert.step) continue;
    if (!is_overdue(alert, step, threshold::kForecastLateness)) return growth_in(alert);
  }
  return std::nullopt;
}

std::string live_line(const Finding& finding, const Process& process) {
  const std::string rank = process.ranks > 0 ? format(" on rank {}", process.rank) : "";
  if (finding.severity == Severity::kFault) {
    return escape_controls(format("whynan: fault{}: {}; born in {}", rank, finding.harm,
                                  op_at(finding.op, finding.phase, finding.stack)));
  }
  return escape_controls(format("whynan: warning{} at step {}: {}; {}", rank,
                                finding.chart_step.value_or(finding.step.value_or(0)), finding.harm,
                                finding.explanation));
}

}  // namespace whynan
