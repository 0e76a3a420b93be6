#include "whynan/blame/verdict.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>

#include "whynan/trace/writer.h"

namespace whynan {
namespace {

using testing::HasSubstr;
using enum SinkKind;

// Each op has one site, whose number is also its line.
enum Line : uint32_t { kLog = 1, kExp, kInput, kUse };

class Analysis : public testing::Test {
 protected:
  Journal& add_process(const std::string& key) {
    Journal& added = trace.journals[key];
    uint32_t id = 0;
    for (const char* op : {"log", "exp", "input", "use"}) {
      ++id;
      added.add(Stack{id, {{"train.py", id}}});
      added.add(Site{id, id, op});
    }
    added.add(Progress{.ops = 1000, .steps = 20, .trains = true, .finished = true});
    return added;
  }

  uint64_t born(Line line, int64_t step = 5) {
    const BirthKind kind = line == kLog   ? BirthKind::kDomain
                           : line == kExp ? BirthKind::kOverflow
                                          : BirthKind::kExternal;
    const uint64_t id = ++clock;
    journal->add(Birth{id, id, line, step, kind, line == kExp ? INFINITY : NAN, DType::kFloat32});
    return id;
  }

  void reaches(uint64_t id, SinkKind kind) {
    const Birth& birth = journal->births.at(id);
    Sink sink{id, ++clock, kUse, birth.step, kind, birth.value, {}, 1};
    sink.time = static_cast<int64_t>(clock);
    journal->add(sink);
  }

  std::string_view verdict(const AnalysisOptions& options = {}) {
    report = analyse(trace, options);
    return name_of(report.verdict);
  }
  [[nodiscard]] const Finding& root() const { return report.findings.at(0); }

  Trace trace;
  Journal* journal = &add_process("p");
  uint64_t clock = 0;
  Report report;
};

TEST_F(Analysis, ABirthThatReachesNoSinkIsIgnored) {
  born(kLog);
  born(kLog);
  journal->progress.births = {{kLog, 40}};
  EXPECT_EQ(verdict(), "healthy");
  ASSERT_EQ(report.ignored.size(), 1);
  EXPECT_EQ(report.ignored[0].op, "log");
  EXPECT_EQ(report.ignored[0].count, 40);
}

TEST_F(Analysis, AFaultNamesItsBirthAndItsGravestHarm) {
  born(kExp);
  const uint64_t birth = born(kLog);
  reaches(birth, kLoss);
  reaches(birth, kWeight);
  reaches(born(kInput, 6), kLoss);  // born after the weights were ruined
  EXPECT_EQ(verdict(), "fault");
  ASSERT_EQ(report.findings.size(), 1);
  EXPECT_EQ(root().cause, "log-of-negative");
  EXPECT_EQ(root().step, 5);
  EXPECT_EQ(root().stack.frames.at(0).line, kLog);
  EXPECT_EQ(root().harm, "the weights became NaN at step 5");
  EXPECT_EQ(report.ignored.size(), 1);
}

TEST_F(Analysis, AFaultComesBeforeAnEarlierWarning) {
  reaches(born(kExp), kEscape);
  EXPECT_EQ(verdict(), "warning");
  reaches(born(kLog), kLoss);
  EXPECT_EQ(verdict(), "fault");
  EXPECT_EQ(root().op, "log");
  EXPECT_EQ(report.findings.size(), 2);
  EXPECT_EQ(verdict({.since = clock + 1}), "healthy");
}

TEST_F(Analysis, ALossScalerPardonsOverflowAlone) {
  journal->add(LossScale{5, 1024, true});
  reaches(born(kExp), kGradient);
  EXPECT_EQ(verdict(), "healthy");
  EXPECT_EQ(report.ignored.at(0).reason, "the loss scaler skipped the step");
  reaches(born(kLog), kGradient);
  EXPECT_EQ(verdict(), "fault");
  EXPECT_EQ(root().op, "log");
}

TEST_F(Analysis, ALossScalerDoesNotPardonAPoisonedBuffer) {
  journal->add(LossScale{5, 1024, true});
  reaches(born(kExp), kBuffer);
  EXPECT_EQ(verdict(), "fault");
}

TEST_F(Analysis, ACollapsingScaleIsAFault) {
  for (int skip = 0; skip < 12; ++skip) {
    EXPECT_EQ(verdict(), "healthy") << skip;
    journal->add(LossScale{5 + skip, std::ldexp(1024, -skip), true});
    reaches(born(kExp, 5 + skip), kGradient);
  }
  EXPECT_EQ(verdict(), "fault");
  EXPECT_EQ(root().cause, "loss-scale-collapse");
  EXPECT_EQ(root().step, 5);
}

TEST_F(Analysis, ASkippedBatchIsAWarningIfTrainingGoesOn) {
  reaches(born(kLog), kTest);
  EXPECT_EQ(verdict(), "warning");
  journal->progress.steps = 5;
  EXPECT_EQ(verdict(), "fault");
}

TEST_F(Analysis, UncheckedNeverReadsAsHealthy) {
  journal->progress.gaps = {{"an op", 2}};
  EXPECT_EQ(verdict(), "healthy");
  EXPECT_EQ(report.unwatched.at(0).count, 2);
  journal->progress.ops = 0;
  EXPECT_EQ(verdict(), "unchecked");
  journal->progress.ops = 1;
  trace.damage = {{"bad checksum", 1, true}};
  EXPECT_EQ(verdict(), "unchecked");
  reaches(born(kLog), kLoss);
  EXPECT_EQ(verdict(), "fault");
}

TEST_F(Analysis, SaysHowARunWasCutShort) {
  EXPECT_EQ(analyse(trace).cut_short, "");
  journal->process.pid = 7;
  journal->progress.finished = false;
  EXPECT_EQ(analyse(trace).cut_short, "process 7 did not finish");
  EXPECT_EQ(verdict(), "unchecked");
  trace.run = whynan::Run{{}, 143, 15};
  EXPECT_EQ(verdict(), "healthy");
  trace.run.reset();
  journal->progress.terminated = true;
  EXPECT_EQ(analyse(trace).cut_short, "");
  EXPECT_EQ(verdict(), "healthy");
  trace.run = whynan::Run{{}, 137, 9};
  EXPECT_THAT(analyse(trace).cut_short, HasSubstr("signal 9"));
  EXPECT_EQ(verdict(), "unchecked");
}

TEST_F(Analysis, TheFirstRankToBeHarmedIsTheRoot) {
  Journal* first = std::exchange(journal, &add_process("q"));
  journal->process.rank = 1;
  reaches(born(kLog), kLoss);
  journal = first;
  reaches(born(kInput), kLoss);
  EXPECT_EQ(verdict(), "fault");
  EXPECT_EQ(root().rank, 1);
  EXPECT_TRUE(report.has_ranks);
}

TEST_F(Analysis, AValueFromAWorkerIsBlamedOnTheWorkersLine) {
  Journal* trainer = std::exchange(journal, &add_process("worker"));
  reaches(born(kLog, 0), kHandoff);
  EXPECT_EQ(verdict(), "healthy");
  journal = trainer;
  reaches(born(kInput), kLoss);
  EXPECT_EQ(verdict(), "fault");
  EXPECT_EQ(root().op, "log");
  EXPECT_EQ(root().step, 5);
  EXPECT_TRUE(root().inferred);
}

TEST_F(Analysis, AnAlertIsAWarningUntilItsFaultComes) {
  const Alert alert{AlertKind::kGrowth, ++clock, kUse, 4, 1, 2, 500, DType::kFloat16, kExp, 9};
  journal->add(alert);
  Journal& other = add_process("q");
  other.process.rank = 1;
  other.add(alert);
  other.add(Alert{.kind = AlertKind{99}});
  EXPECT_EQ(verdict(), "healthy");  // after 20 steps, it has not come true
  journal->progress.steps = other.progress.steps = 12;
  EXPECT_EQ(verdict(), "warning");
  ASSERT_EQ(report.findings.size(), 1);
  EXPECT_EQ(root().cause, "steady-growth");
  EXPECT_THAT(root().ranks, testing::ElementsAre(0, 1));
  EXPECT_EQ(verdict({.since = clock + 1}), "healthy");

  reaches(born(kLog), kLoss);
  EXPECT_EQ(verdict(), "fault");
  EXPECT_EQ(report.findings.at(1).cause, "steady-growth");
  journal->sinks.clear();
  reaches(born(kExp, 10), kLoss);
  EXPECT_EQ(verdict(), "fault");
  EXPECT_EQ(report.findings.size(), 1);
  EXPECT_EQ(root().cause, "divergence");
}

TEST_F(Analysis, AFaultIsSettledOnceItsStepCannotBeSkipped) {
  const uint64_t birth = born(kLog);
  reaches(birth, kLoss);
  const uint64_t loss = clock;
  EXPECT_EQ(settled_faults(*journal, loss).size(), 0);  // it may be a sampler's trial
  journal->progress.has_optimizer = true;
  EXPECT_EQ(settled_faults(*journal, loss - 1).size(), 0);
  EXPECT_EQ(settled_faults(*journal, loss).size(), 1);
  reaches(birth, kTest);
  EXPECT_EQ(settled_faults(*journal, loss).size(), 0);
}

TEST_F(Analysis, AnOverflowAfterGrowthIsDivergence) {
  std::string folder = testing::TempDir() + "whynan-XXXXXX";
  ASSERT_NE(mkdtemp(folder.data()), nullptr);
  trace.folder = folder;
  TraceWriter writer(folder, "p");
  for (int step = 0; step < 5; ++step) {
    const Health health{.known = Health::kChecked, .largest = std::pow(100, step)};
    writer.add(Event{++clock, kUse, step, {}, {{.dtype = DType::kFloat32, .health = health}}});
  }
  writer.flush_events();
  reaches(born(kExp), kLoss);
  const Report grown = analyse(trace);
  std::filesystem::remove_all(folder);
  EXPECT_EQ(grown.findings.at(0).cause, "divergence");
  EXPECT_THAT(grown.findings.at(0).explanation, HasSubstr("since step 0, first in use at train.py:4"));
  EXPECT_EQ(analyse(trace).findings.at(0).cause, "exp-overflow");  // the verdict needs no events
}

}  // namespace
}  // namespace whynan
