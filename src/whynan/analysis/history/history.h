#pragma once

#include "whynan/analysis/history/heat_map.h"
#include "whynan/blame/report.h"
#include "whynan/trace/reader.h"

namespace whynan {

// A row of the heat maps: a module, a source line outside any module, or several that first ran in turn.
struct Band {
  std::string first;
  std::string last;
  int64_t count = 0;
  std::string source;  // of the first, if that is a line
};

// A cell of the heat maps.
struct Spot {
  size_t band = 0;
  bool is_gradient = false;
  int64_t position = 0;
};

struct Snapshot {
  Histogram histogram;
  std::optional<int64_t> step;
};

// What a run knows of a site, besides the one output in its row of the table.
struct SiteHistory {
  Phase phase = Phase::kForward;
  std::optional<double> peak;  // the largest finite magnitude of any output
  std::optional<int64_t> peak_step;
  std::optional<int64_t> histogram_step;  // of the row's
  std::optional<Snapshot> earliest;       // if the row's histogram is a later one
};

// What a run looked like over time. Its size does not grow with the steps.
struct History {
  static constexpr size_t kMaxBands = 512;
  static constexpr int64_t kMaxColumns = 384;

  // Without steps, a position is how often the op had run before.
  bool has_steps = false;
  std::vector<Band> bands;  // in the order in which they first ran
  HeatMap whole{kMaxColumns};
  std::optional<HeatMap> close_up;  // of the steps before the root cause, if they are a small part of the run
  std::optional<Spot> growth;       // where it began
  std::optional<Spot> fault;        // the first bad output from the root cause's birth on
  std::vector<SiteHistory> sites;   // one for each row of Report::tensors
  std::vector<LossScale> loss_scales;  // evenly thinned
  int64_t skipped_steps = 0;
  std::map<std::string, std::map<int64_t, std::string>> lines;  // recorded source, by file and number
};

// The events of a watched block, which may be part of a longer recording.
struct EventRange {
  uint64_t since = 0;  // a sequence number
  int64_t most = INT64_MAX;
};

// Reads the events once, and fills the history, the training and the tensors of the trace's report. A row of
// the table has its site's first bad output, or else the last one that was summarised.
void add_history(Trace& trace, Report& report, const EventRange& range = {});

// The same for a block that this process watched. If its trace cannot be read, the report says so.
void add_own_history(Report& report, uint64_t since);

}  // namespace whynan
