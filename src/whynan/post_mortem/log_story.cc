#include "whynan/post_mortem/log_story.h"

#include <fmt/core.h>

#include <cmath>
#include <ranges>
#include <utility>

#include "whynan/base/thresholds.h"
#include "whynan/blame/phrases.h"
#include "whynan/formats/logs/logs.h"
#include "whynan/training/loss_history.h"

namespace whynan::post_mortem {
namespace {

using logs::Point;
using training::LossHistory;

struct Curve {
  std::string tag;
  std::vector<Point> points;

  [[nodiscard]] int64_t last_step() const { return points.empty() ? -1 : points.back().step; }
};

bool is_finite_point(const Point& point) { return std::isfinite(point.value); }
bool is_training_loss(std::string_view tag) { return logs::names_loss(tag) && !logs::names_evaluation(tag); }
bool is_evaluation_loss(std::string_view tag) { return logs::names_loss(tag) && logs::names_evaluation(tag); }

// The one with the most points. Of a total and its terms, the total has the shortest name.
Curve main_curve(const logs::Curves& curves, bool (*is_wanted)(std::string_view)) {
  Curve best;
  for (const auto& [tag, points] : curves.by_tag) {
    if (is_wanted(tag) &&
        std::pair(points.size(), best.tag.size()) > std::pair(best.points.size(), tag.size()))
      best = {tag, points};
  }
  return best;
}

// Each trainer_state.json has the whole history, but only TensorBoard's goes on after the last checkpoint.
logs::Curves longest_log(const RunFiles& run, std::vector<Gap>& gaps) {
  logs::Curves longest;
  const auto offer = [&](logs::Curves curves) {
    const int64_t reach = main_curve(longest, is_training_loss).last_step();
    if (longest.by_tag.empty() || main_curve(curves, is_training_loss).last_step() > reach)
      longest = std::move(curves);
  };
  const auto offer_state = [&](const fs::path& file) {
    try {
      offer(logs::read_trainer_state(file));
      return true;
    } catch (const Error& error) {
      gaps.push_back({error.what(), 1, true});
      return false;
    }
  };
  for (const CheckpointFiles& checkpoint : run.checkpoints | std::views::reverse) {
    std::error_code missing;
    const fs::path file = checkpoint.path / kTrainerState;
    if (checkpoint.numbering && fs::exists(file, missing) && offer_state(file)) break;
  }
  for (const fs::path& file : run.trainer_states) offer_state(file);
  logs::Curves events;
  for (const fs::path& file : run.event_files) {
    try {
      if (const auto damage = logs::add_event_file(file, events))
        gaps.push_back({damage->message, 1, !damage->torn});
    } catch (const Error& error) {
      gaps.push_back({fmt::format("{}: {}", file.string(), error.what()), 1, true});
    }
  }
  offer(std::move(events));
  return longest;
}

// Trainer leaves non-finite losses out of its mean, which is then 0.
void restore_hidden_nans(Curve& loss, const Curve& gradient) {
  for (Point& point : loss.points) {
    if (point.value != 0) continue;
    const auto norm = std::ranges::lower_bound(gradient.points, point.step, {}, &Point::step);
    if (norm != gradient.points.end() && norm->step == point.step && !is_finite_point(*norm))
      point.value = NAN;
  }
}

// Where the curve left the finite values for good, or else where it first did.
std::optional<LoggedEvent> find_non_finite(const Curve& curve) {
  const std::vector<Point>& points = curve.points;
  auto first = std::find_if(points.rbegin(), points.rend(), is_finite_point).base();
  const bool lasts = first != points.end();
  if (!lasts) first = std::ranges::find_if_not(points, is_finite_point);
  if (first == points.end()) return {};
  LoggedEvent event{LoggedEvent::kNonFinite, curve.tag, first->step, {}, first->value, lasts};
  event.text =
      fmt::format("{} is {} {} step {}", curve.tag, number(event.value), lasts ? "from" : "at", event.step);
  if (first != points.begin()) {
    event.usual = first[-1].value;
    event.text += fmt::format(", after {} at step {}", number(first[-1].value), first[-1].step);
  }
  if (!lasts) event.text += ", and finite again later";
  return event;
}

double quantile_among(std::span<const Point> points, double share) {
  LossHistory history;
  for (const Point& point : points.last(std::min(points.size(), threshold::kLevelPoints)))
    history.add(point.value);
  return history.quantile(share);
}

// But for a few points.
bool stays_over(std::span<const Point> points, double level) {
  size_t allowed = std::min(points.size() / 4, threshold::kLevelPoints);
  for (const Point& point : points) {
    if (point.value <= level && allowed-- == 0) return false;
  }
  return quantile_among(points, 0.25) > level;
}

// The first jump from which the curve did not come back, or else the last.
std::optional<LoggedEvent> find_jump(const std::string& tag, std::span<const Point> points) {
  std::optional<LoggedEvent> jump;
  LossHistory history;
  for (size_t at = 0; at < points.size() && !(jump && jump->lasts); history.add(points[at++].value)) {
    if (!history.is_jump(points[at].value)) continue;
    const double usual = history.quantile(0.5);
    const bool lasts =
        stays_over(points.subspan(at), usual + (threshold::kDivergedLoss - 1) * std::abs(usual));
    jump = {LoggedEvent::kJump, tag, points[at].step, usual, points[at].value, lasts};
    jump->text = fmt::format("{} jumped from about {} to {} at step {}{}", tag, number(usual),
                             number(jump->value), jump->step, lasts ? "" : ", and fell back");
  }
  return jump;
}

// The loss has ended far above its start, or has lost much of its progress. A jump is where that began.
std::optional<LoggedEvent> find_rise(const std::string& tag, std::span<const Point> points,
                                     const std::optional<LoggedEvent>& jump) {
  const size_t window = std::min(points.size() / 3, threshold::kLevelPoints);
  if (window == 0) return {};
  LossHistory history;
  double best = HUGE_VAL;
  for (const Point& point : points) {
    history.add(point.value);
    if (std::cmp_greater_equal(history.count(), window)) best = std::min(best, history.quantile(0.5, window));
  }
  const double start = quantile_among(points.first(std::min<size_t>(window, LossHistory::kFirstLosses)), 0.5);
  best = std::min(best, start);
  const double times =
      window < threshold::kSteadyPoints ? threshold::kJumpOverMedian : threshold::kDivergedLoss;
  const auto is_up = [&](double value) {
    return value - best > (times - 1) * std::abs(best) &&
           value - best >= threshold::kLostProgress * (start - best);
  };
  if (jump && jump->lasts) {
    const auto since = std::ranges::lower_bound(points, jump->step, {}, &Point::step);
    if (is_up(quantile_among({since, points.end()}, 0.25))) return jump;
  }
  // A loss that may be negative has no scale by which to call a slow rise large.
  if (history.was_negative() || start <= 0 || !is_up(history.quantile(0.25, window))) return {};
  const auto first = std::find_if(points.rbegin() + 1, points.rend(), [&](const Point& point) {
                       return point.value <= (1 + threshold::kNearBest) * best;
                     }).base();
  const double level = history.quantile(0.5, window);
  return LoggedEvent{LoggedEvent::kRise,
                     tag,
                     first->step,
                     best,
                     level,
                     true,
                     fmt::format("{} rose from about {} to {}, from step {} on", tag, number(best),
                                 number(level), first->step)};
}

std::vector<Point> finite_points(std::vector<Point> points) {
  std::erase_if(points, std::not_fn(is_finite_point));
  return points;
}

Finding finding_for(const LoggedEvent& event, Severity severity, std::string cause, std::string harm) {
  Finding finding{.severity = severity,
                  .cause = std::move(cause),
                  .op = "log",
                  .step = event.step,
                  .stack = {.name = event.tag},
                  .harm = std::move(harm),
                  .explanation = event.text,
                  .birth = {.kind = BirthKind::kExternal, .detail = BirthDetail::kFlag},
                  .chart_step = event.step};
  finding.is_of_training = true;
  return finding;
}

}  // namespace

LogStory read_logs(const RunFiles& run) {
  LogStory story;
  const logs::Curves curves = longest_log(run, story.gaps);
  Curve loss = main_curve(curves, is_training_loss);
  Curve evaluation = main_curve(curves, is_evaluation_loss);
  if (loss.points.empty()) std::swap(loss, evaluation);
  const Curve gradient = main_curve(curves, logs::names_gradient_norm);
  const Curve as_logged = loss;
  restore_hidden_nans(loss, gradient);
  story.losses = std::ssize(loss.points);
  story.last_step = loss.last_step();

  std::optional<LoggedEvent> bad_loss = find_non_finite(loss);
  const auto step_of = [](const std::optional<LoggedEvent>& event) { return event ? event->step : -1; };
  if (bad_loss && step_of(find_non_finite(as_logged)) != bad_loss->step)
    bad_loss->text += fmt::format(" (logged as 0, with a non-finite {})", gradient.tag);
  std::optional<LoggedEvent> bad_gradient = find_non_finite(gradient);
  if (bad_gradient && !bad_gradient->lasts) bad_gradient.reset();
  std::optional<LoggedEvent> bad_evaluation = find_non_finite(evaluation);
  if (bad_evaluation && !bad_evaluation->lasts) bad_evaluation.reset();
  const std::vector<Point> losses = finite_points(loss.points);
  std::optional<LoggedEvent> jump = find_jump(loss.tag, losses);
  const std::optional<LoggedEvent> rise = find_rise(loss.tag, losses, jump);
  if (jump && !rise) jump->lasts = jump->lasts && bad_loss && bad_loss->lasts;

  const auto note_non_finite = [&](const LoggedEvent& event, Severity severity) {
    story.finding = finding_for(
        event, severity, "non-finite-in-log",
        fmt::format("the logged {} was {} at step {}", event.tag, number(event.value), event.step));
  };
  const auto points_from = [](const Curve& curve, int64_t step) {
    return curve.points.end() - std::ranges::lower_bound(curve.points, step, {}, &Point::step);
  };
  if (bad_loss && bad_loss->lasts) {
    note_non_finite(*bad_loss, Severity::kFault);
  } else if (rise) {
    const bool is_last = points_from(loss, rise->step) == 1;
    story.finding = finding_for(*rise, Severity::kWarning, is_last ? "loss-spike" : "divergence",
                                fmt::format("the logged {} rose at step {}, and {}", loss.tag, rise->step,
                                            is_last ? "the log ends there" : "stayed up"));
  } else if (bad_loss) {
    note_non_finite(*bad_loss, Severity::kWarning);
  } else if (bad_evaluation) {
    note_non_finite(*bad_evaluation, Severity::kWarning);
  } else if (bad_gradient && points_from(gradient, bad_gradient->step) > 1 &&
             gradient.last_step() - bad_gradient->step >= threshold::kLastingGradients) {
    note_non_finite(*bad_gradient, Severity::kWarning);
  }

  std::optional<LoggedEvent> gradient_jump = find_jump(gradient.tag, finite_points(gradient.points));
  if (gradient_jump && !gradient_jump->lasts && gradient_jump->step != step_of(jump)) gradient_jump.reset();
  const auto slow_rise = rise && rise->kind == LoggedEvent::kRise ? rise : std::nullopt;
  for (const auto& event : {slow_rise, jump, gradient_jump, bad_loss, bad_gradient, bad_evaluation}) {
    if (event) story.events.push_back(*event);
  }
  std::ranges::stable_sort(story.events, {}, &LoggedEvent::step);
  return story;
}

}  // namespace whynan::post_mortem
