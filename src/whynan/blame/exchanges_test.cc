#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>

#include "whynan/blame/verdict.h"

namespace whynan {
namespace {

using testing::ElementsAre;

class Ranks : public testing::Test {
 protected:
  enum Line : uint32_t { kLog = 1, kSqrt, kAllReduce, kUse };

  void start(int64_t count) {
    for (int64_t rank = 0; rank < count; ++rank) {
      Journal& journal = of(rank);
      journal.add(Process{.rank = rank, .ranks = count});
      uint32_t id = 0;
      for (const char* op : {"log", "sqrt", "all_reduce", "use"}) {
        ++id;
        journal.add(Stack{id, {{"train.py", id}}});
        journal.add(Site{id, id, op});
      }
      journal.add(Progress{.ops = 1, .steps = 9, .trains = true, .finished = true});
    }
  }

  Journal& of(int64_t rank) { return trace.journals[std::to_string(rank)]; }

  Birth& born(int64_t rank, Line line, int64_t step = 5) {
    const uint64_t id = ++sequence;
    return of(rank).births[id] = {id, id, line, step, BirthKind::kDomain, NAN, DType::kFloat32};
  }

  Birth& received(int64_t rank, int64_t turn) {
    Birth& birth = born(rank, kAllReduce);
    birth.kind = BirthKind::kReceived;
    birth.received = {"world", turn};
    return birth;
  }

  Sink& reaches(int64_t rank, const Birth& birth, SinkKind kind) {
    return of(rank).sinks.emplace_back(Sink{birth.id, ++sequence, kUse, birth.step, kind, NAN, {}, 1});
  }

  void sends(int64_t rank, const Birth& birth, int64_t turn) {
    Sink& sink = reaches(rank, birth, SinkKind::kSent);
    sink.site = kAllReduce;
    sink.sent = {"world", turn};
  }

  Trace trace;
  uint64_t sequence = 0;
};

TEST_F(Ranks, TheClockDoesNotDecideWhichWasFirst) {
  start(2);
  reaches(0, born(0, kSqrt, 6), SinkKind::kLoss).time = 1;
  reaches(1, born(1, kLog, 5), SinkKind::kLoss).time = 2;
  const Report report = analyse(trace);
  ASSERT_EQ(report.findings.size(), 2);
  EXPECT_EQ(report.findings[0].op, "log");
  EXPECT_EQ(report.findings[0].rank, 1);
}

TEST_F(Ranks, OneLineOnSeveralRanksIsOneFinding) {
  start(4);
  for (const int64_t rank : {3, 1}) reaches(rank, born(rank, kLog), SinkKind::kLoss);
  reaches(0, born(0, kLog, 6), SinkKind::kLoss);
  const Report report = analyse(trace);
  ASSERT_EQ(report.findings.size(), 1);
  EXPECT_THAT(report.findings[0].ranks, ElementsAre(1, 3));
}

TEST_F(Ranks, AValueThatIsPassedOnManyTimesKeepsItsBirthAndAShortPath) {
  start(2);
  constexpr int64_t kTurns = 20'000;
  sends(1, born(1, kLog), 1);
  for (int64_t turn = 1; turn < kTurns; ++turn)
    sends((turn + 1) % 2, received((turn + 1) % 2, turn), turn + 1);
  reaches(0, received(0, kTurns), SinkKind::kLoss);
  const Finding found = analyse(trace).findings.at(0);
  EXPECT_EQ(found.op, "log");
  EXPECT_EQ(found.rank, 1);
  EXPECT_LT(found.path.size(), 40);
}

TEST_F(Ranks, ACircleOfSendersEnds) {
  start(2);
  const Birth& first = received(0, 1);
  sends(0, first, 2);
  sends(1, received(1, 2), 1);
  reaches(0, first, SinkKind::kLoss);
  EXPECT_EQ(analyse(trace).findings.at(0).cause, "received-from-another-rank");
}

TEST_F(Ranks, ASecondAnalysisGivesTheSameFinding) {
  start(2);
  sends(1, born(1, kLog), 7);
  reaches(0, received(0, 7), SinkKind::kWeight);
  const Finding first = analyse(trace).findings.at(0);
  const Finding second = analyse(trace).findings.at(0);
  EXPECT_EQ(first.rank, 1);
  EXPECT_EQ(second.rank, 1);
  EXPECT_EQ(second.path.size(), first.path.size());
}

}  // namespace
}  // namespace whynan
