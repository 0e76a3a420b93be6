#include <fmt/core.h>

#include <cmath>
#include <map>
#include <utility>

#include "whynan/formats/export/export.h"
#include "whynan/formats/export/valid_text.h"
#include "whynan/formats/tensorboard/event_file.h"
#include "whynan/formats/tensorboard/summary.h"

namespace whynan {
namespace {

// One module's ops of one phase, in one step.
struct Series {
  std::optional<double> largest;
  std::optional<int64_t> nan;
  std::optional<int64_t> infinite;
  int64_t bad_tensors = 0;
  std::optional<Histogram> histogram;

  void add(const Output& output, Phase phase) {
    const Health& health = output.health;
    if (health.knows(Health::kLargest)) largest = std::max(largest.value_or(0), health.largest);
    if (health.knows(Health::kNonFiniteCounts) ||
        (health.knows(Health::kFlags) && !health.has_non_finite())) {
      nan = nan.value_or(0) + health.nan;
      infinite = infinite.value_or(0) + health.neg_inf + health.pos_inf;
    }
    bad_tensors += output.flagged || health.has_non_finite() ? 1 : 0;
    if (!output.histogram) return;
    // A module's last op gives its output, while its gradients come from all of them.
    histogram =
        histogram && phase != Phase::kForward ? merge(*histogram, *output.histogram) : *output.histogram;
  }

  [[nodiscard]] std::string summary(const std::string& tag) const {
    std::string summary;
    const auto add_scalar = [&](std::string_view name, auto value) {
      if (value) tf::append_scalar(summary, fmt::format("{}/{}", tag, name), static_cast<float>(*value));
    };
    add_scalar("largest", largest);
    add_scalar("nan", nan);
    add_scalar("inf", infinite);
    add_scalar("bad_tensors", std::optional(bad_tensors));
    if (!histogram || histogram->buckets.empty()) return summary;
    double count = 0;
    for (const int64_t part : histogram->counts) count += static_cast<double>(part);
    const double mean = histogram->sum / count;
    add_scalar("mean", std::optional(mean));
    add_scalar("rms", std::optional(std::sqrt(histogram->squares / count)));
    return summary + summary::histogram(tag, *histogram);
  }
};

// One process is one of TensorBoard's runs.
class RunWriter {
 public:
  explicit RunWriter(const std::filesystem::path& folder) : writer_(folder) {}

  void add(const Journal& journal, const Event& event) {
    if (event.step.value_or(step_) != step_) {
      write_step();
      step_ = *event.step;
    }
    const Phase phase = journal.site(event.site).phase;
    for (const Output& output : event.outputs) {
      const bool is_float = is_inexact(output.dtype) || output.dtype == DType::kUnknown;
      if (!is_float || !(output.flagged || output.health.knows(Health::kFlags))) continue;
      series_[{journal.stack_of(event.site).name, phase}].add(output, phase);
    }
  }

  void finish() {
    write_step();
    writer_.flush();
  }

 private:
  void write_step() {
    std::string summary;
    for (const auto& [key, series] : series_) {
      const auto& [module, phase] = key;
      const char* kind = phase == Phase::kBackward    ? "gradients"
                         : phase == Phase::kOptimizer ? "updates"
                                                      : "activations";
      summary += series.summary(fmt::format("{}/{}", module.empty() ? "(top)" : valid_text(module), kind));
    }
    if (!summary.empty())
      writer_.add({.wall_time = tf::seconds_since_1970(), .step = step_, .summary = summary});
    series_.clear();
  }

  summary::EventWriter writer_;
  int64_t step_ = 0;
  std::map<std::pair<std::string, Phase>, Series> series_;
};

}  // namespace

int64_t export_tensorboard(Trace& trace, const std::filesystem::path& folder) {
  std::optional<RunWriter> run;
  const Journal* current = nullptr;
  std::map<int64_t, int> processes_of_rank;
  const auto processes = std::count_if(trace.journals.begin(), trace.journals.end(),
                                       [](const auto& entry) { return entry.second.progress.ops > 0; });
  int64_t ops = 0;
  read_all_events(trace, [&](const Journal& journal, const Event& event) {
    if (std::exchange(current, &journal) != &journal) {
      if (run) run->finish();
      const int earlier = processes_of_rank[journal.process.rank]++;
      const std::string name =
          fmt::format("rank{}{}", journal.process.rank, earlier > 0 ? fmt::format("-{}", earlier) : "");
      run.emplace(processes > 1 ? folder / name : folder);
    }
    run->add(journal, event);
    return ++ops > 0;
  });
  if (run) run->finish();
  return ops;
}

}  // namespace whynan
