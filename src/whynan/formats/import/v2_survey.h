#pragma once

#include "whynan/formats/tfdbg/v2_reader.h"
#include "whynan/trace/reader.h"

// What importing a v2 dump finds out, for those who then read its records themselves.
namespace whynan::tfdbg {

// The step of each record of one file. Only the changes are stored.
class RecordSteps {
 public:
  void add(std::optional<int64_t> step) {
    if (step != of(records_)) changes_[records_] = step;
    ++records_;
  }

  [[nodiscard]] std::optional<int64_t> of(int64_t record) const {
    const auto later = changes_.upper_bound(record);
    return later == changes_.begin() ? std::nullopt : std::prev(later)->second;
  }

 private:
  std::map<int64_t, std::optional<int64_t>> changes_;
  int64_t records_ = 0;
};

struct SurveyedSet {
  FileSet files;
  RecordSteps executions;
  RecordSteps traces;
};

struct V2Survey {
  Trace trace;                    // with one journal for each set
  std::vector<SurveyedSet> sets;  // those of the latest run; the first has the graphs and the executions
};

// Throws Error if `path` is no v2 dump.
V2Survey survey_v2(const std::filesystem::path& path, const EventHandler* events = nullptr);

}  // namespace whynan::tfdbg
