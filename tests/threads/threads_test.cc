// Keeps each of whynan's own threads busy beside another, for TSan.

#include <fmt/core.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <cmath>
#include <thread>

#include "whynan/analysis/diff/diff.h"
#include "whynan/base/file.h"
#include "whynan/blame/verdict.h"
#include "whynan/record/values.h"
#include "whynan/scan/compare.h"
#include "whynan/scan/scan.h"

namespace whynan {
namespace {

namespace fs = std::filesystem;

class Threads : public testing::Test {
 protected:
  ~Threads() override { fs::remove_all(folder_); }

  // Arrays that are read side by side, and a larger one that is split. `last` ends each.
  fs::path write_weights(const std::string& name, float last) {
    make_folders(folder_ / name);
    for (int index = 0; index < 20; ++index) {
      std::vector<float> values(index == 0 ? 600'000 : 1000, 1);
      values.back() = last;
      const std::string header =
          fmt::format("{{'descr': '<f4', 'fortran_order': False, 'shape': ({},)}}", values.size());
      append_or_throw(folder_ / name / fmt::format("{}.npy", index),
                      {fmt::format("\x93NUMPY\1{0}{1:c}{0}", '\0', header.size()),
                       header,
                       {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)}});
    }
    return folder_ / name;
  }

  fs::path folder_ = testing::TempDir() + "whynan-threads-" + std::to_string(getpid());
};

void observe_loss(const Op& op, uint32_t stack, float result) {
  const float operand = -1;
  Value input{{&operand, DType::kFloat32}};
  Value output{{&result, DType::kFloat32}};
  Values::instance().observe({&op, stack}, {&input, 1}, {&output, 1});
  Values::instance().judge(SinkKind::kLoss, stack, "backward", {&output, 1});
}

TEST_F(Threads, TheRecorderCountsEveryOpWhileItsTickerWrites) {
  make_folders(folder_);
  Recorder& recorder = Recorder::instance();
  recorder.start({.folder = folder_, .tells_live = false});
  constexpr int kOps = 150;
  std::vector<std::thread> threads;
  for (const float result : {1.0F, 2.0F, NAN}) {
    threads.emplace_back([&, result] {
      const Op& op = recorder.define_op("log", true);
      const uint32_t stack = recorder.define_stack({.name = std::to_string(result)});
      for (int done = 1; done <= kOps; ++done) {
        observe_loss(op, stack, result);
        if (done % 50 != 0) continue;
        recorder.report({}, true);
        // The ticker writes only when its callers pause.
        std::this_thread::sleep_for(std::chrono::milliseconds(750));
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  recorder.finish();
  Trace trace = read_trace(folder_);
  const Report report = analyse(trace);
  EXPECT_EQ(report.ops, kOps * threads.size());
  EXPECT_EQ(report.verdict, Verdict::kFault);

  // Each side of a diff is read by a thread.
  Trace same = read_trace(folder_);
  EXPECT_EQ(diff_traces(trace, same).verdict, Verdict::kHealthy);
}

TEST_F(Threads, AScanReadsTensorsSideBySide) {
  int64_t done = 0;
  const Report report =
      scan_weights(std::array{write_weights("a", NAN)},
                   {.progress = [&](int64_t bytes, int64_t) { done = std::max(done, bytes); }});
  EXPECT_EQ(report.verdict, Verdict::kFault);
  EXPECT_EQ(done, (600'000 + 19 * 1000) * sizeof(float));
}

TEST_F(Threads, AComparisonFeedsLargeTensorsFromThreads) {
  const fs::path one = write_weights("a", 1);
  EXPECT_EQ(compare_weights(one, one).verdict, Verdict::kHealthy);
  EXPECT_NE(compare_weights(one, write_weights("b", 2)).verdict, Verdict::kHealthy);
}

}  // namespace
}  // namespace whynan
