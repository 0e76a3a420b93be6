#include "whynan/record/journal_writer.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include "whynan/blame/verdict.h"
#include "whynan/trace/allowance.h"

namespace whynan {
namespace {

class Keeping : public ::testing::Test {
 protected:
  void SetUp() override {
    std::string name = ::testing::TempDir() + "whynan-XXXXXX";
    ASSERT_NE(mkdtemp(name.data()), nullptr);
    options.folder = name;
    journal_writer.emplace(sites, options, false);
    journal_writer->count_ops(1);
  }
  void TearDown() override {
    journal_writer.reset();
    std::filesystem::remove_all(options.folder);
  }

  void overflow(int64_t step, SinkKind kind) {
    const auto id = static_cast<uint64_t>(step + 1);
    const Birth birth{id, id, site, step, BirthKind::kOverflow, INFINITY};
    journal_writer->count_birth(birth);
    journal_writer->add_sink(birth, {id, id, site, step, kind, INFINITY});
  }

  [[nodiscard]] Report report() const {
    Trace trace = read_trace(options.folder);
    return analyse(trace);
  }

  SiteTable sites;
  uint32_t site = sites.site_for(0, sites.define_op("mul", true), Phase::kBackward);
  RecordingOptions options{.max_trace_bytes = 1 << 20, .tells_live = false};
  std::optional<JournalWriter> journal_writer;
};

TEST_F(Keeping, OldTotalsLeaveTheJournal) {
  overflow(0, SinkKind::kWeight);
  for (int step = 1; step <= 2000; ++step) {
    journal_writer->set_steps(step, true);
    journal_writer->flush();
  }
  EXPECT_LT(bytes_under(options.folder), 8000);
  EXPECT_EQ(report().steps, 2000);
  EXPECT_EQ(report().verdict, Verdict::kFault);
}

TEST_F(Keeping, EndlessSkipsStaySmallAndPardoned) {
  int64_t step = 0;
  for (; step < 400'000; step += 2) {
    overflow(step, SinkKind::kGradient);
    journal_writer->add_loss_scale({step, 1024, true});
    journal_writer->set_steps(step + 2, true);
  }
  journal_writer->flush();
  EXPECT_LT(journal_writer->journal().sinks.size(), 200);
  EXPECT_LT(bytes_under(options.folder), 200'000);
  EXPECT_NE(report().verdict, Verdict::kFault);

  overflow(step, SinkKind::kWeight);
  EXPECT_EQ(report().findings.at(0).step, step);
}

TEST_F(Keeping, WhatAScalerMayYetSkipIsNoFaultWhileItRuns) {
  journal_writer->add_loss_scale({0, 1024, false});
  journal_writer->set_steps(5, true);
  overflow(5, SinkKind::kGradient);
  EXPECT_TRUE(report().is_running);
  EXPECT_EQ(report().cut_short, "");
  EXPECT_EQ(report().verdict, Verdict::kHealthy);
  journal_writer->flush(true);
  EXPECT_FALSE(report().is_running);
  EXPECT_EQ(report().verdict, Verdict::kFault);
}

TEST_F(Keeping, AForkWritesOutAndLeavesTheParentRunning) {
  journal_writer->flush();
  journal_writer->count_ops(6);
  const pid_t child = fork();
  if (child == 0) {
    journal_writer.reset();
    _exit(0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(report().ops, 7);
  EXPECT_TRUE(report().is_running);
  // The thread comes back.
  journal_writer->count_ops(1);
  while (report().ops < 8) usleep(20'000);
}

}  // namespace
}  // namespace whynan
