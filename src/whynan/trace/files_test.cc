#include "whynan/trace/records_test.h"

namespace whynan {
namespace {

class Files : public testing::Test {
 protected:
  void SetUp() override {
    std::string name = testing::TempDir() + "whynan-XXXXXX";
    ASSERT_NE(mkdtemp(name.data()), nullptr);
    folder = name;
    fs::current_path(folder);
  }
  void TearDown() override {
    fs::current_path(home);
    fs::remove_all(folder);
  }

  static void put(const fs::path& file, const std::string& bytes) {
    std::ofstream(file, std::ios::binary) << bytes;
  }

  // One frame for each of three steps, all of one size.
  static std::string three_frames() {
    std::string bytes;
    for (const int step : {1, 2, 3}) append_frame(bytes, encoded({LossScale{step}}));
    return bytes;
  }

  // One segment for each of the sequence numbers 1 to `count`.
  void write_segments(uint64_t count) const {
    TraceWriter writer(folder, "p", {}, 1);
    writer.add(Site{.id = 1, .op = "log"});
    for (uint64_t sequence = 1; sequence <= count; ++sequence) {
      writer.add(EventView{sequence, 1});
      writer.flush_events();
    }
  }

  static std::vector<uint64_t> sequences(Trace& trace, size_t most = SIZE_MAX) {
    std::vector<uint64_t> seen;
    read_events(trace, "p", [&](const Record& record) {
      seen.push_back(std::get<Event>(record).sequence);
      return seen.size() < most;
    });
    return seen;
  }

  fs::path home = fs::current_path();
  fs::path folder;
};

TEST_F(Files, EachProcessHasItsOwnJournalAndEvents) {
  for (const int rank : {0, 1}) {
    TraceWriter writer(folder, rank == 0 ? "p" : "p1");
    writer.add(Process{.rank = rank});
    writer.add(Progress{.ops = 1});
    writer.add(Progress{.ops = 2});
    writer.add(Event{.sequence = 5});
    writer.add(Event{.sequence = 6});
    writer.flush_events();
  }
  Trace trace = read_trace(folder);
  EXPECT_EQ(trace.journals.size(), 2);
  EXPECT_EQ(trace.journals.at("p1").process.rank, 1);
  EXPECT_EQ(trace.journals.at("p").progress.ops, 2);
  EXPECT_THAT(sequences(trace), ElementsAre(5, 6));
}

TEST_F(Files, SegmentsAreReadInOrderAndMayBeThinned) {
  write_segments(12);
  Trace trace = read_trace(folder);
  EXPECT_EQ(trace.journals.at("p").site(1).op, "log");
  EXPECT_THAT(sequences(trace), ElementsAre(1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12));
  ASSERT_TRUE(fs::remove("p.000001.events"));
  EXPECT_THAT(sequences(trace, 3), ElementsAre(1, 3, 4));
  EXPECT_TRUE(trace.damage.empty());
}

TEST_F(Files, ADamagedSegmentLosesOnlyItself) {
  write_segments(3);
  put("p.000001.events", std::string(40, 'x'));
  Trace trace = read_trace(folder);
  EXPECT_THAT(sequences(trace), ElementsAre(1, 3));
  ASSERT_EQ(trace.damage.size(), 1);
  EXPECT_THAT(trace.damage[0].what, HasSubstr("p.000001.events from byte 0: bad checksum"));
  EXPECT_FALSE(trace.damage[0].whole);
}

TEST_F(Files, EveryTruncationKeepsWhatCameBefore) {
  const std::string bytes = three_frames();
  const size_t frame = bytes.size() / 3;
  for (size_t size = 0; size <= bytes.size(); ++size) {
    SCOPED_TRACE(size);
    put("p.journal", bytes.substr(0, size));
    Trace trace = read_trace(".");
    EXPECT_EQ(trace.journals["p"].loss_scales.size(), size / frame);
    ASSERT_EQ(trace.damage.size(), size > 0 && size % frame == 0 ? 0 : 1);
    if (size % frame == 0) continue;
    EXPECT_EQ(trace.damage[0].what,
              "./p.journal from byte " + std::to_string(size - size % frame) + ": the last record is torn");
    EXPECT_TRUE(trace.damage[0].whole);
  }
}

TEST_F(Files, AnyChangedByteIsAWholeGap) {
  const size_t size = three_frames().size();
  for (size_t at = 0; at < size; ++at) {
    SCOPED_TRACE(at);
    std::string bytes = three_frames();
    ++bytes[at];
    put("p.journal", bytes);
    Trace trace = read_trace(folder);
    EXPECT_EQ(trace.journals["p"].loss_scales.size(), at / (size / 3));
    ASSERT_EQ(trace.damage.size(), 1);
    EXPECT_THAT(trace.damage[0].what, HasSubstr("bad checksum"));
    EXPECT_TRUE(trace.damage[0].whole);
  }
}

TEST_F(Files, RefusesWhatItCannotReadByName) {
  EXPECT_EQ(error_of([] { read_trace("absent"); }), "absent: no such folder");
  EXPECT_THAT(error_of([] { read_trace("."); }), HasSubstr("not a trace folder"));
  std::string bytes;
  append_frame(bytes, whole(1, kTraceVersion + 1));
  put("p.journal", bytes);
  EXPECT_THAT(error_of([] { read_trace("."); }),
              testing::AllOf(HasSubstr("./p.journal, byte 0: format version"), HasSubstr("upgrade whynan")));
}

// The folder is moved away, since permissions do not stop root.
TEST_F(Files, AnUnwritableFolderSendsTheJournalToTheSpill) {
  fs::create_directory("out");
  TraceWriter writer("out", "z", "memory");
  const auto write = [&](int step) {
    writer.add(LossScale{step});
    writer.add(EventView{});
    writer.flush_events();
  };
  write(1);
  fs::rename("out", "away");
  write(2);
  fs::rename("away", "out");
  write(3);
  EXPECT_THAT(writer.problem(), testing::StartsWith("out: "));
  EXPECT_EQ(writer.lost_events(), 2);
  EXPECT_EQ(read_trace("out").journals.at("z").loss_scales.size(), 1);

  const std::string all = shown(std::vector<LossScale>{{1}, {2}, {3}});
  EXPECT_EQ(shown(read_abridged({"out"}, "memory").journals.at("z").loss_scales), all);
  fs::rename("memory", fs::path("out") / kSpillName);  // sorts before z.journal, and is read after it
  EXPECT_EQ(shown(read_trace("out").journals.at("z").loss_scales), all);
}

TEST_F(Files, RunFoldersAreNumberedAndNeverReused) {
  EXPECT_EQ(create_run_folder({}), "whynan-runs/0001");
  EXPECT_EQ(MappedFile("whynan-runs/.gitignore").bytes(), "*\n");
  fs::create_directory("whynan-runs/0041");
  fs::create_directory("whynan-runs/99-notes");
  EXPECT_EQ(create_run_folder({}), "whynan-runs/0042");
  EXPECT_EQ(latest_run("whynan-runs"), "whynan-runs/0042");

  EXPECT_EQ(create_run_folder("a/b"), "a/b");
  put("a/b/p.journal", "");
  fs::create_directory("a/b/0001");
  EXPECT_EQ(latest_run("a/b"), "a/b");
  EXPECT_THAT(error_of([] { create_run_folder("a/b"); }), HasSubstr("a/b: already holds a trace"));
}

}  // namespace
}  // namespace whynan
