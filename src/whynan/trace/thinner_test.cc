#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "whynan/trace/allowance.h"
#include "whynan/trace/presence.h"
#include "whynan/trace/records_test.h"

namespace whynan {
namespace {

constexpr int64_t kCap = 1 << 20;

// A program whose steps each run the same ops.
struct Program {
  Program(const fs::path& folder, const std::string& key, uint32_t ops = 20, Process about = {})
      : writer(folder, key), ops(ops) {
    writer.keep_within(kCap);
    writer.add(about);
    writer.flush_journal();
  }

  void run(int64_t steps, double magnitude = 1) {
    for (const int64_t end = step + steps; step < end; ++step) {
      for (uint32_t site = 1; site <= ops; ++site) {
        const Health health{.known = Health::kChecked, .count = 4, .largest = site == 7 ? magnitude : site};
        const std::array outputs{OutputView{{sequence, 1}, DType::kFloat32, {}, &health}};
        writer.add(EventView{++sequence, site, step, {}, outputs});
      }
    }
  }

  void finish() {
    writer.flush_events();
    writer.add(Progress{.ops = static_cast<int64_t>(sequence), .finished = true});
    writer.flush_journal();
    writer.leave();
  }

  TraceWriter writer;
  uint32_t ops;
  int64_t step = 0;
  uint64_t sequence = 0;
};

struct Remains {
  std::map<int64_t, int64_t> steps;  // with the events of each
  int64_t events = 0;
  int64_t missing = 0;
};

class Thinning : public testing::Test {
 protected:
  void SetUp() override {
    std::string name = testing::TempDir() + "whynan-XXXXXX";
    ASSERT_NE(mkdtemp(name.data()), nullptr);
    folder = name;
  }
  void TearDown() override { fs::remove_all(folder); }

  // Each event is there once, in order, or is announced as missing.
  [[nodiscard]] Remains read(const std::string& key) const {
    Trace trace = read_trace(folder);
    Remains remains;
    read_events(trace, key, [&](const Record& record) {
      if (const auto* hole = std::get_if<Progress>(&record))
        return remains.missing += hole->thinned_events, true;
      ++remains.steps[std::get<Event>(record).step.value_or(-1)];
      EXPECT_EQ(std::get<Event>(record).sequence, ++remains.events + remains.missing);
      return !HasFailure();
    });
    for (const Gap& gap : trace.damage) EXPECT_THAT(gap.what, HasSubstr("torn"));
    return remains;
  }

  fs::path folder;
};

TEST_F(Thinning, NothingIsDroppedWellBelowTheCap) {
  Program program(folder, "p");
  program.run(700);
  program.finish();
  EXPECT_GT(bytes_under(folder), kCap / 2);
  EXPECT_EQ(read("p").missing, 0);
}

TEST_F(Thinning, KeepsTheRecentStepsFindingsSpikesAndAnEvenSample) {
  Random random(3);
  Program program(folder, "p");
  std::vector<int64_t> spikes;
  int64_t finding = 0;
  for (int round = 0; round < 40; ++round) {
    program.run(static_cast<int64_t>(400 + random() % 100));
    spikes.push_back(program.step);
    program.run(1, 50);
    if (round == 10) {
      program.run(60);
      finding = program.step - 1;
      program.writer.keep_detail_near(program.sequence);
    }
    ASSERT_LE(bytes_under(folder), kCap);
  }
  program.finish();

  const Remains remains = read("p");
  EXPECT_EQ(remains.missing, program.writer.thinned_events());
  EXPECT_EQ(remains.events + remains.missing, program.sequence);
  for (const auto& [step, events] : remains.steps) ASSERT_EQ(events, program.ops) << step;
  for (const int64_t step : spikes) EXPECT_TRUE(remains.steps.contains(step)) << step;
  for (int64_t offset = 0; offset < 50; ++offset) {
    for (const int64_t step : {offset, finding + 5 - offset, program.step - 1 - offset})
      EXPECT_TRUE(remains.steps.contains(step)) << step;
  }
  for (int64_t step = 1; step < program.step; step += 512) EXPECT_TRUE(remains.steps.contains(step)) << step;
  EXPECT_LT(std::distance(fs::directory_iterator(folder), {}), 80);
}

TEST_F(Thinning, StepsOfAnySizeStayWithinTheCap) {
  for (const uint32_t ops : {1U, 700U, 3000U, 100'000U}) {
    fs::remove_all(folder);
    fs::create_directory(folder);
    Program program(folder, "p", ops);
    while (program.sequence < 100'000) {
      program.run(500 / ops + 1);
      ASSERT_LE(bytes_under(folder), kCap) << ops;
    }
    program.finish();
    EXPECT_GT(bytes_under(folder), kCap / 2) << ops;
    EXPECT_EQ(read("p").events + program.writer.thinned_events(), program.sequence) << ops;
  }
}

TEST_F(Thinning, ProcessesShareTheCap) {
  Program early(folder, "early");
  early.run(2000);
  Program late(folder, "late");
  Program later(folder, "later");
  for (int round = 0; round < 200; ++round) {
    for (Program* program : {&early, &late, &later}) program->run(10);
    // Writers may take a moment to see each other.
    ASSERT_LE(bytes_under(folder), kCap * 5 / 4);
  }
  EXPECT_LE(bytes_under(folder), kCap);
  for (const char* key : {"early", "late", "later"}) EXPECT_GT(read(key).steps.size(), 100) << key;
}

TEST_F(Thinning, EndedWorkersMakeRoomAndKeepTheirBirths) {
  int64_t thinned = 0;
  int64_t ops = 0;
  for (int number = 0; number < 60; ++number) {
    Program worker(folder, "w" + std::to_string(number), 20, {.forked = true});
    worker.writer.add(Stack{.id = 1, .name = std::string(20'000, 'x')});
    if (number == 2) worker.writer.add(Birth{.id = 1});
    worker.run(50);
    worker.finish();
    thinned += worker.writer.thinned_events();
    ops += worker.writer.adopted_ops();
    ASSERT_LE(bytes_under(folder), kCap);
  }
  const Trace trace = read_trace(folder);
  EXPECT_EQ(trace.journals.at("w2").births.size(), 1);
  int64_t events = 0;
  for (const auto& [key, journal] : trace.journals) {
    ops += journal.progress.ops;
    events += read(key).events;
  }
  EXPECT_EQ(ops, 60'000);
  EXPECT_EQ(events + thinned, 60'000);
}

TEST_F(Thinning, SegmentsThatAKillLeftBehindAreNotReadTwice) {
  Program program(folder, "p");
  program.run(600);
  const fs::path copy = folder.string() + "-copy";
  fs::copy(folder, copy);
  program.run(3000);
  program.finish();
  const int64_t events = read("p").events;
  fs::copy(copy, folder, fs::copy_options::skip_existing | fs::copy_options::recursive);
  fs::remove_all(copy);
  EXPECT_GT(read("p").events, events);
}

TEST_F(Thinning, ATraceCanBeReadWhileItIsThinnedAndAfterAKill) {
  const pid_t child = fork();
  if (child == 0) {
    Program program(folder, "p");
    while (getppid() != 1) program.run(1);
    _exit(0);
  }
  while (!holds_trace(folder) || read_trace(folder).journals.empty()) std::this_thread::yield();
  for (int thinned = 0; thinned < 5 && !HasFailure();) thinned += read("p").missing > 0 ? 1 : 0;
  EXPECT_TRUE(read_trace(folder).is_running);
  kill(child, SIGKILL);
  siginfo_t ending{};
  waitid(P_PID, child, &ending, WEXITED | WNOWAIT);
  EXPECT_FALSE(read_trace(folder).is_running);  // as a zombie
  waitpid(child, nullptr, 0);
  EXPECT_FALSE(read_trace(folder).is_running);
  EXPECT_GT(read("p").events, 5000);
}

TEST_F(Thinning, AProcessOnAnotherMachineRunsWhileItsFileIsFresh) {
  std::ofstream(folder / "p.running") << "elsewhere 1 1\n";
  EXPECT_TRUE(is_present(folder, "p"));
  fs::last_write_time(folder / "p.running", fs::file_time_type::clock::now() - std::chrono::hours(1));
  EXPECT_FALSE(is_present(folder, "p"));
}

TEST(SegmentNames, SortPastAMillion) {
  EXPECT_EQ(segment_path("f", "p", 12), "f/p.000012.events");
  EXPECT_LT(segment_path("f", "p", 999'999), segment_path("f", "p", 1'000'000));
  EXPECT_LT(segment_path("f", "p", 9'999'999), segment_path("f", "p", 10'000'000));
}

}  // namespace
}  // namespace whynan
