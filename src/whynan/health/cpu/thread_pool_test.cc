#include "whynan/health/cpu/thread_pool.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <latch>
#include <thread>
#include <vector>

namespace whynan::cpu {
namespace {

// Returns only if both tasks run at once.
void meet() {
  std::latch both(2);
  parallel_for(
      2, [](void* context, int) { static_cast<std::latch*>(context)->arrive_and_wait(); }, &both);
}

TEST(ThreadPool, RunsEachTaskOnceForConcurrentCallers) {
  std::vector<std::thread> callers;
  for (const int count : {0, 1, 2, 5, 40}) {
    callers.emplace_back([count] {
      std::vector<int> calls(count);
      for (int round = 0; round < 500; ++round) {
        parallel_for(
            count, [](void* context, int index) { ++static_cast<int*>(context)[index]; }, calls.data());
      }
      EXPECT_EQ(calls, std::vector<int>(count, 500));
    });
  }
  for (std::thread& caller : callers) caller.join();
}

TEST(ThreadPool, HasThreadsAgainAfterAFork) {
  meet();
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    meet();
    _exit(0);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  meet();
}

}  // namespace
}  // namespace whynan::cpu
