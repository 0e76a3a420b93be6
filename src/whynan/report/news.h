#pragma once

#include <mutex>
#include <set>
#include <tuple>

#include "whynan/blame/report.h"

namespace whynan {

// Tells each finding of a growing trace once. Thread-safe.
class News {
 public:
  // A report of its own for each finding that is new, or more severe than it was.
  std::vector<Report> in(const Report& report) {
    const std::scoped_lock lock(mutex_);
    std::vector<Report> news;
    for (const Finding& finding : report.findings) {
      if (!told_.emplace(finding.rank, finding.stack.name, finding.op, finding.phase, finding.severity)
               .second)
        continue;
      Report& own = news.emplace_back(report);
      own.findings = {finding};
      own.verdict = finding.severity == Severity::kFault ? Verdict::kFault : Verdict::kWarning;
      own.ignored.clear();
    }
    return news;
  }

 private:
  std::mutex mutex_;
  std::set<std::tuple<int64_t, std::string, std::string, Phase, Severity>> told_;
};

}  // namespace whynan
