#include "whynan/base/output.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <csignal>

namespace whynan {
namespace {

namespace fs = std::filesystem;

void die_at_work(const fs::path& folder, int number) {
  std::signal(number, SIG_DFL);
  const OutputFolder logs(folder / "logs", {});
  make_folders(logs.draft() / "rank0");
  append_or_throw(logs.draft() / "rank0" / "events", {"half"});
  OutputFile(folder / "report", {}).write_with([&](const fs::path& draft) {
    append_or_throw(draft, {"half"});
    std::raise(number);
  });
}

TEST(OutputDeathTest, ASignalLeavesNoDraft) {
  const fs::path folder = fs::path(testing::TempDir()) / ("whynan-output-" + std::to_string(getpid()));
  make_folders(folder);
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    EXPECT_EXIT(die_at_work(folder, number), testing::KilledBySignal(number), "");
    EXPECT_TRUE(fs::is_empty(folder));
  }
  fs::remove_all(folder);
}

}  // namespace
}  // namespace whynan
