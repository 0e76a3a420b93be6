#pragma once

#include "whynan/blame/report.h"
#include "whynan/trace/reader.h"

namespace whynan {

// One optimizer of one process.
struct Learner {
  int64_t rank = 0;
  int64_t pid = 0;
  int64_t optimizer = 0;
};

struct TrainingPoint {
  StepSummary summary;  // every figure in it is finite
  int64_t shown = 0;    // its step, on the trainer's charts
};

struct TrainingCurve {
  Learner learner;
  std::vector<TrainingPoint> points;  // by step
};

// Ranks whose weights and updates have the same size share a row, with the figures of the first.
struct ParameterRow {
  int64_t optimizer = 0;
  std::vector<int64_t> ranks;
  ParameterSummary summary;
};

// How a run trained. Its size does not grow with the steps, the ranks or the parameters.
struct TrainingHistory {
  static constexpr int64_t kMaxColumns = 512;  // a curve has at most one point in each
  static constexpr size_t kMaxPoints = 8192;
  static constexpr size_t kMaxParameters = 2000;

  int64_t first_step = 0;
  int64_t last_step = 0;
  std::vector<ChartStep>
      axis;  // the trainer's number for the first step of each column, and for the last step
  // Where not all fit, these keep the ranks and the parameters that findings name.
  std::vector<TrainingCurve> curves;
  std::vector<ParameterRow> parameters;
  size_t all_curves = 0;
  size_t all_parameters = 0;
};

struct StepRange {
  int64_t first = 0;
  int64_t last = INT64_MAX;
};

// Null if no optimizer's step was recorded in that range.
std::shared_ptr<const TrainingHistory> training_history(const Trace& trace, const Report& report,
                                                        const StepRange& range = {});

}  // namespace whynan
