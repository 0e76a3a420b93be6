#include "whynan/analysis/history/training_history.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

#include "whynan/blame/user_terms.h"

namespace whynan {
namespace {

// A learner's records.
struct Source {
  Learner learner;
  const Journal* journal = nullptr;
  std::vector<const StepSummary*> summaries;  // by step, and never empty
};

auto order_of(const Learner& learner) { return std::tuple(learner.rank, learner.pid, learner.optimizer); }

// The ranks of the findings come first.
std::vector<Source> sources_of(const Trace& trace, const Report& report, const StepRange& range) {
  std::vector<Source> sources;
  for (const auto& [process, journal] : trace.journals) {
    std::map<int64_t, std::vector<const StepSummary*>> by_optimizer;
    for (const StepSummary& summary : journal.step_summaries) {
      if (summary.steps > 0 && summary.step >= range.first && summary.step <= range.last)
        by_optimizer[summary.optimizer].push_back(&summary);
    }
    for (auto& [optimizer, summaries] : by_optimizer) {
      std::ranges::stable_sort(summaries, {}, &StepSummary::step);
      sources.push_back(
          {{journal.process.rank, journal.process.pid, optimizer}, &journal, std::move(summaries)});
    }
  }
  std::set<int64_t> named;
  for (const Finding& finding : report.findings) named.insert(finding.rank);
  std::ranges::stable_sort(sources, {}, [&](const Source& source) {
    return std::pair(!named.contains(source.learner.rank), order_of(source.learner));
  });
  return sources;
}

StepSummary finite_part(StepSummary summary) {
  for (std::optional<double>* figure :
       {&summary.loss, &summary.highest_loss, &summary.rate, &summary.gradient_norm, &summary.update_size}) {
    if (*figure && !std::isfinite(**figure)) figure->reset();
  }
  return summary;
}

// All but the mean loss and the rate merge by their maximum, so a spike survives.
void merge(StepSummary& into, const StepSummary& next) {
  constexpr int64_t kMostSteps = int64_t{1} << 61U;
  into.steps = std::min(into.steps + next.steps, kMostSteps);
  into.highest_loss = std::max({into.highest_loss, into.loss, next.highest_loss, next.loss});
  if (next.loss) {
    const double share = static_cast<double>(next.steps) / static_cast<double>(into.steps);
    into.loss = std::lerp(into.loss.value_or(*next.loss), *next.loss, share);
  }
  if (next.rate) into.rate = next.rate;
  into.gradient_norm = std::max(into.gradient_norm, next.gradient_norm);
  into.update_size = std::max(into.update_size, next.update_size);
}

TrainingCurve curve_of(const Source& source, int64_t first_step, int64_t width, const Journal& numbered) {
  TrainingCurve curve{source.learner};
  const auto column_of = [&](const StepSummary& summary) { return (summary.step - first_step) / width; };
  for (const StepSummary* summary : source.summaries) {
    if (!curve.points.empty() && column_of(curve.points.back().summary) == column_of(*summary)) {
      merge(curve.points.back().summary, finite_part(*summary));
    } else {
      curve.points.push_back({finite_part(*summary), shown_step(numbered, summary->step)});
    }
  }
  return curve;
}

void set_steps(const std::vector<Source>& sources, const Report& report, TrainingHistory& history) {
  history.first_step = INT64_MAX;
  history.last_step = report.steps - 1;
  const auto include = [&](int64_t step) {
    history.first_step = std::min(history.first_step, step);
    history.last_step = std::max(history.last_step, step);
  };
  for (const Source& source : sources) {
    include(source.summaries.front()->step);
    include(source.summaries.back()->step);
  }
  for (const Finding& finding : report.findings) {
    if (finding.step >= 0) include(*finding.step);
  }
}

void add_curves(const std::vector<Source>& sources, TrainingHistory& history) {
  // A power of two, as the steps of a summary are.
  const auto width = static_cast<int64_t>(std::bit_ceil(
      static_cast<uint64_t>((history.last_step - history.first_step) / TrainingHistory::kMaxColumns + 1)));
  // A trainer may tell only one of its ranks.
  const auto told =
      std::ranges::find_if(sources, [](const Source& one) { return !one.journal->chart_steps.empty(); });
  const Journal& numbered = *(told != sources.end() ? *told : sources[0]).journal;
  for (int64_t step = history.first_step; step < history.last_step; step += width)
    history.axis.push_back({step, shown_step(numbered, step)});
  history.axis.push_back({history.last_step, shown_step(numbered, history.last_step)});

  size_t points = 0;
  for (const Source& source : sources) {
    TrainingCurve curve = curve_of(source, history.first_step, width, numbered);
    points += curve.points.size();
    if (points > TrainingHistory::kMaxPoints) break;
    history.curves.push_back(std::move(curve));
  }
  history.all_curves = sources.size();
  std::ranges::stable_sort(history.curves, {},
                           [](const TrainingCurve& one) { return order_of(one.learner); });
}

void add_parameters(const std::vector<Source>& sources, const Report& report, TrainingHistory& history) {
  std::set<std::string> named;
  for (const Finding& finding : report.findings) {
    if (finding.is_of_training) named.insert(finding.stack.name);
  }
  struct Row {
    int64_t optimizer;
    const ParameterSummary* summary;
    size_t place;  // in its table
    std::set<int64_t> ranks;
  };
  std::vector<Row> rows;
  // By their bits, since a NaN cannot be ordered.
  std::map<std::tuple<int64_t, size_t, std::string_view, uint64_t, uint64_t>, size_t> known;
  for (const Source& source : sources) {
    const auto table = source.journal->parameter_tables.find(source.learner.optimizer);
    if (table == source.journal->parameter_tables.end()) continue;
    for (size_t place = 0; place < table->second.parameters.size(); ++place) {
      const ParameterSummary& one = table->second.parameters[place];
      const auto [entry, is_new] =
          known.try_emplace({table->first, place, one.name, std::bit_cast<uint64_t>(one.size),
                             std::bit_cast<uint64_t>(one.update_size)},
                            rows.size());
      if (is_new) rows.push_back({table->first, &one, place});
      rows[entry->second].ranks.insert(source.learner.rank);
    }
  }
  history.all_parameters = rows.size();
  const auto is_plain = [&](const Row& row) { return !named.contains(row.summary->name); };
  std::ranges::stable_sort(rows, {}, is_plain);
  rows.resize(std::min(rows.size(), TrainingHistory::kMaxParameters));
  // A parameter's rows stand together, so that ranks can be compared.
  std::ranges::stable_sort(rows, {}, [&](const Row& row) {
    return std::tuple(is_plain(row), row.optimizer, row.place, *row.ranks.begin());
  });
  for (const Row& row : rows)
    history.parameters.push_back({row.optimizer, {row.ranks.begin(), row.ranks.end()}, *row.summary});
}

}  // namespace

std::shared_ptr<const TrainingHistory> training_history(const Trace& trace, const Report& report,
                                                        const StepRange& range) {
  const std::vector<Source> sources = sources_of(trace, report, range);
  if (sources.empty()) return nullptr;
  auto history = std::make_shared<TrainingHistory>();
  set_steps(sources, report, *history);
  add_curves(sources, *history);
  add_parameters(sources, report, *history);
  return history;
}

}  // namespace whynan
