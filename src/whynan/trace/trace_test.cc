#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <bit>
#include <cstdlib>
#include <fstream>
#include <numeric>
#include <protozero/pbf_writer.hpp>
#include <random>

#include "whynan/base/error.h"
#include "whynan/base/file.h"
#include "whynan/base/framing.h"
#include "whynan/trace/reader.h"
#include "whynan/trace/run_folder.h"
#include "whynan/trace/schema.h"
#include "whynan/trace/writer.h"

namespace whynan {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;
using Random = std::mt19937_64;

// Visits the parts of any stored type, so that a new member is tested as soon as the schema has it.
template <class T, class Visit>
void for_each_part(T& value, Visit visit) {
  if constexpr (std::is_same_v<std::remove_const_t<T>, Health>) {
    std::apply([&](auto&... part) { (visit(part), ...); },
               std::tie(value.known, value.has_nan, value.has_pos_inf, value.has_neg_inf, value.count,
                        value.largest, value.nan, value.neg_inf, value.pos_inf, value.negative, value.zero,
                        value.positive, value.subnormal, value.min, value.max, value.mean));
  } else if constexpr (requires { value.size(); }) {
    for (auto& item : value) visit(item);
  } else if constexpr (requires { value.has_value(); }) {
    if (value) visit(*value);
  } else {
    std::apply([&](auto... member) { (visit(value.*member), ...); },
               schema::kMembers<std::remove_const_t<T>>);
  }
}

// Doubles are shown by their bits, so that NaN and -0 compare.
template <class T>
std::string shown(const T& value) {
  if constexpr (std::is_same_v<T, Record>) {
    return std::to_string(value.index()) + std::visit([](const auto& one) { return shown(one); }, value);
  } else if constexpr (std::is_same_v<T, double>) {
    return shown(std::bit_cast<uint64_t>(value));
  } else if constexpr (std::is_scalar_v<T>) {
    return std::to_string(static_cast<uint64_t>(value));
  } else {
    std::string text = "{";
    for_each_part(value, [&](const auto& part) { text.append(shown(part)).append(" "); });
    return text + "}";
  }
}

template <class T>
void randomize(T& value, Random& random) {
  // Varints of every length, and many zeros, which are left out of a message.
  const uint64_t shift = random() % 64;
  const uint64_t bits = random() % 4 == 0 ? 0 : random() >> shift;
  if constexpr (std::is_same_v<T, double>) {
    value = std::array<double, 5>{0.0, -0.0, NAN, -INFINITY, std::bit_cast<double>(random())}[bits % 5];
  } else if constexpr (std::is_same_v<T, int64_t>) {
    value = static_cast<int64_t>(shift < 8 ? ~(bits >> 3U) : bits >> 3U);  // three counts still add up
  } else if constexpr (std::is_scalar_v<T>) {
    value = static_cast<T>(bits);
  } else {
    if constexpr (requires { value.size(); }) {
      value.resize(bits % 4);
    } else if constexpr (requires { value.has_value(); }) {
      if (bits != 0) value.emplace();
    }
    for_each_part(value, [&](auto& part) { randomize(part, random); });
  }
}

template <size_t... kIndex>
std::vector<Record> one_of_each(std::index_sequence<kIndex...> /*indices*/) {
  return {Record(std::in_place_index<kIndex>)...};
}

std::string encoded(const std::vector<Record>& records) {
  std::string block = begin_block("p");
  for (const Record& record : records) append_record(block, record);
  return block;
}

std::vector<Record> decoded(const std::string& block) {
  std::vector<Record> records;
  decode_block(block, [&](std::string_view process, Record&& record) {
    EXPECT_EQ(process, "p");
    records.push_back(std::move(record));
  });
  return records;
}

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

// One protobuf field each.
std::string whole(uint32_t field, int64_t value) {
  std::string bytes;
  protozero::pbf_writer(bytes).add_int64(field, value);
  return bytes;
}
std::string real(uint32_t field, double value) {
  std::string bytes;
  protozero::pbf_writer(bytes).add_double(field, value);
  return bytes;
}
std::string text(uint32_t field, const std::string& value) {
  std::string bytes;
  protozero::pbf_writer(bytes).add_string(field, value);
  return bytes;
}
std::string message(uint32_t field, std::initializer_list<std::string> fields) {
  return text(field, std::accumulate(fields.begin(), fields.end(), std::string()));
}
std::string header() { return whole(1, 1) + text(2, "p"); }

void expect_stored_as(const Record& record, const std::string& bytes) {
  EXPECT_EQ(shown(decoded(header() + bytes)), shown(std::vector{record}));
  EXPECT_EQ(encoded({record}), header() + bytes);
}

TEST(Codec, EveryRecordComesBackAsItWasWritten) {
  Random random(1);
  for (int round = 0; round < 200; ++round) {
    auto records = one_of_each(std::make_index_sequence<std::variant_size_v<Record>>());
    for (Record& record : records) {
      if (round > 0) std::visit([&](auto& one) { randomize(one, random); }, record);
    }
    ASSERT_EQ(shown(decoded(encoded(records))), shown(records)) << "round " << round;
  }
}

TEST(Codec, KeepsAVarianceThatNoDoubleHolds) {
  if (sizeof(long double) == sizeof(double)) GTEST_SKIP();
  const Health health{.known = Health::kAll, .count = 4, .negative = 2, .positive = 2, .m2 = 4e600L};
  const Health back = std::get<LateResult>(decoded(encoded({LateResult{.health = health}})).at(0)).health;
  EXPECT_NEAR(static_cast<double>(back.m2 / health.m2), 1, 1e-15);
}

// The sizes lie on both sides of each limit of the short form.
TEST(Codec, BorrowedEventsDecodeLikeOwnedOnes) {
  Random random(2);
  for (int round = 0; round < 2000; ++round) {
    Event event{.step = round % 3};
    randomize(event.sequence, random);
    randomize(event.site, random);
    event.inputs.resize(random() % 7);
    for (ValueId& input : event.inputs) randomize(input, random);
    event.outputs.resize(random() % 4);
    std::vector<OutputView> outputs;
    for (Output& output : event.outputs) {
      randomize(output, random);
      const Shape& shape = output.shape.emplace(random() % 8, 1 << (round % 20));
      Health& h = output.health;
      h.known = Health::kAll;
      if (round % 8 != 0) h = {Health::kChecked, h.has_nan, h.has_pos_inf, h.has_neg_inf, h.count, h.largest};
      if (round % 8 != 1) output.hash.reset();
      if (round % 8 != 2) output.histogram.reset();
      output.flagged = false;  // only imports have these
      outputs.push_back({output.value, output.dtype, shape, &h, output.hash,
                         output.histogram ? &*output.histogram : nullptr});
    }
    std::string block = begin_block("p");
    append_event(block, {event.sequence, event.site, round % 3, event.inputs, outputs});
    ASSERT_EQ(shown(decoded(block)), shown(std::vector<Record>{event})) << "round " << round;
  }
}

// Stored traces hold these bytes: add to the Format tests, and change nothing in them.
TEST(Format, FieldNumbers) {
  const auto id = [](uint32_t field) { return message(field, {whole(1, 7), whole(2, 8)}); };
  const Health count{.known = Health::kCount};
  expect_stored_as(whynan::Run{.command = {"a", "b"}, .exit_status = -1, .signal = 9},
                   message(3, {text(1, "a"), text(1, "b"), whole(2, -1), whole(3, 9)}));
  expect_stored_as(Process{.pid = 7, .rank = 8, .level = Level::kFull, .forked = true},
                   message(4, {whole(1, 7), whole(2, 8), whole(3, 2), whole(4, 1)}));
  const Frame frame{.file = "f", .line = 8, .function = "g", .source = "s", .library = true};
  expect_stored_as(
      Stack{.id = 7, .frames = {frame}, .name = "n", .role = Role::kLoading, .following = "x"},
      message(5,
              {whole(1, 7), message(2, {text(1, "f"), whole(2, 8), text(3, "g"), text(4, "s"), whole(5, 1)}),
               text(3, "n"), whole(4, 3), text(5, "x")}));
  expect_stored_as(Site{.id = 7, .stack = 8, .op = "a", .phase = Phase::kBackward, .inner_op = "b"},
                   message(6, {whole(1, 7), whole(2, 8), text(3, "a"), whole(4, 1), text(5, "b")}));

  const ValueId value{.storage = 7, .version = 8};
  const Output output{.value = value, .dtype = DType::kFloat16, .shape = Shape{}, .health = count, .hash = 9};
  expect_stored_as(
      Event{.sequence = 5, .site = 6, .step = 0, .inputs = {value}, .outputs = {output}},
      message(7, {whole(1, 5), whole(2, 6), whole(3, 0), id(4),
                  message(5, {id(1), whole(2, 3), text(3, ""), message(4, {whole(1, 1)}), whole(5, 9)})}));
  Health health{
      .known = 255, .has_nan = true, .count = 21, .largest = 9, .nan = 1, .neg_inf = 2, .pos_inf = 3};
  std::tie(health.negative, health.zero, health.positive, health.subnormal) = std::tuple(4, 5, 6, 7);
  std::tie(health.min, health.max, health.mean, health.m2) = std::tuple(-8.0, 8.5, 0.5, 60.0L);
  expect_stored_as(
      LateResult{.sequence = 5, .value = value, .health = health},
      message(8, {whole(1, 5), id(2),
                  message(3, {whole(1, 255), whole(2, 1), whole(3, 21), real(4, 9), whole(5, 1), whole(6, 2),
                              whole(7, 3), whole(8, 4), whole(9, 5), whole(10, 6), whole(11, 7), real(12, -8),
                              real(13, 8.5), real(14, 0.5), real(15, 2)})}));
  expect_stored_as(LateResult{.health = {.has_neg_inf = true}},
                   message(8, {text(2, ""), text(3, whole(2, 4))}));

  expect_stored_as(Birth{.id = 21,
                         .sequence = 22,
                         .site = 23,
                         .step = 24,
                         .kind = BirthKind::kPole,
                         .value = 0.5,
                         .dtype = DType::kFloat32,
                         .shape = {3, 4},
                         .index = {1, 2},
                         .count = 25,
                         .operands = {{.value = 0.0, .dtype = DType::kInt8, .health = count, .producer = 26}},
                         .true_value = 1.5,
                         .inferred = true,
                         .masks = {27, 28}},
                   message(9, {whole(1, 21), whole(2, 22), whole(3, 23), whole(4, 24), whole(5, 5),
                               real(6, 0.5), whole(7, 2), text(8, "\3\4"), text(9, "\1\2"), whole(10, 25),
                               message(11, {real(1, 0), whole(2, 13), text(3, whole(1, 1)), whole(4, 26)}),
                               real(12, 1.5), whole(13, 1), whole(14, 27), whole(14, 28)}));
  expect_stored_as(
      Sink{.birth = 21,
           .sequence = 22,
           .site = 23,
           .step = 24,
           .kind = SinkKind::kBuffer,
           .value = 0.5,
           .path = {{.site = 25, .value = 1.5, .operands = {0, 2}}},
           .elements = 26,
           .name = "w",
           .tensors_hit = 27,
           .tensors = 28,
           .true_value = 2.5,
           .time = 29},
      message(10, {whole(1, 21), whole(2, 22), whole(3, 23), whole(4, 24), whole(5, 4), real(6, 0.5),
                   message(7, {whole(1, 25), real(2, 1.5), real(3, 0), real(3, 2)}), whole(8, 26),
                   text(9, "w"), whole(10, 27), whole(11, 28), real(16, 2.5), whole(17, 29)}));
  expect_stored_as(Sink{.through_derivative = true}, text(10, whole(12, 1)));
  expect_stored_as(Sink{.spread = true}, text(10, whole(13, 1)));
  expect_stored_as(Sink{.tested = true}, text(10, whole(14, 1)));
  expect_stored_as(Sink{.differentiable = true}, text(10, whole(15, 1)));
  expect_stored_as(Sink{.entered_layers = true}, text(10, whole(18, 1)));
  expect_stored_as(LossScale{.step = 7, .scale = 0.5, .skipped = true},
                   message(11, {whole(1, 7), real(2, 0.5), whole(3, 1)}));
  expect_stored_as(Progress{.ops = 21,
                            .steps = 22,
                            .trains = true,
                            .lost_events = 23,
                            .gaps = {{.what = "g", .count = 24, .whole = true}},
                            .births = {{.site = 25, .count = 26}}},
                   message(12, {whole(1, 21), whole(2, 22), whole(3, 1), whole(5, 23),
                                message(6, {text(1, "g"), whole(2, 24), whole(3, 1)}),
                                message(7, {whole(1, 25), whole(2, 26)})}));
  expect_stored_as(Progress{.finished = true}, text(12, whole(4, 1)));
}

template <class Enum>
bool count_from_zero(std::initializer_list<Enum> values) {
  int number = 0;
  return std::all_of(values.begin(), values.end(),
                     [&](Enum one) { return static_cast<int>(one) == number++; });
}

TEST(Format, FieldNumbersForDumpsAndHistograms) {
  expect_stored_as(Process{.runtime = Runtime::kTensorFlow}, message(4, {whole(5, 1)}));
  expect_stored_as(Birth{.detail = BirthDetail::kFlag}, message(9, {whole(15, 2)}));
  const Output output{.histogram = Histogram{{7}, {8}, 1, 2, 3, 4, 5}, .flagged = true};
  const std::string histogram = message(
      6, {text(1, "\7"), text(2, "\10"), real(3, 1), real(4, 2), real(5, 3), real(6, 4), whole(7, 5)});
  expect_stored_as(Event{.outputs = {output}},
                   message(7, {message(5, {text(1, ""), text(4, ""), histogram, whole(7, 1)})}));
}

TEST(Format, EnumNumbers) {
  EXPECT_TRUE(count_from_zero({Level::kUnknown, Level::kOps, Level::kFull}));
  EXPECT_TRUE(count_from_zero({Phase::kForward, Phase::kBackward, Phase::kOptimizer, Phase::kInput}));
  EXPECT_TRUE(count_from_zero({Role::kPlain, Role::kEngine, Role::kOptimizer, Role::kLoading}));
  using B = BirthKind;
  EXPECT_TRUE(count_from_zero({B::kUnknown, B::kLiteral, B::kExternal, B::kUninitialised, B::kOverflow,
                               B::kPole, B::kDomain, B::kUnrecorded}));
  EXPECT_TRUE(count_from_zero({BirthDetail::kElement, BirthDetail::kCounts, BirthDetail::kFlag}));
  EXPECT_TRUE(count_from_zero({Runtime::kTorch, Runtime::kTensorFlow}));
  using S = SinkKind;
  EXPECT_TRUE(count_from_zero({S::kUnknown, S::kLoss, S::kWeight, S::kOptimizerState, S::kBuffer,
                               S::kGradient, S::kDecision, S::kEscape, S::kWrongZero, S::kErased,
                               S::kSaturated, S::kTest, S::kException, S::kHandoff, S::kCrash}));
  using H = Health;
  EXPECT_EQ(shown(std::vector{H::kCount, H::kFlags, H::kLargest, H::kNonFiniteCounts, H::kSignCounts,
                              H::kSubnormal, H::kRange, H::kMoments}),
            "{1 2 4 8 16 32 64 128 }");
  std::string names;
  for (int number = 1; number <= 24; ++number)
    names.append(info(static_cast<DType>(number)).name).append(" ");
  EXPECT_EQ(names,
            "float64 float32 float16 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz "
            "float8_e8m0fnu float8_e4m3 float8_e3m4 float8_e4m3b11fnuz int8 int16 int32 int64 uint8 uint16 "
            "uint32 uint64 bool complex32 complex64 complex128 ");
}

TEST(Codec, SkipsUnknownFieldsAndRecords) {
  const std::string unknown = whole(90, 1) + real(91, 2) + text(92, "later");
  const std::string stack = message(5, {unknown, message(2, {unknown, whole(2, 8)}), whole(4, 200), unknown});
  const std::vector<Record> known = {Stack{.frames = {{.line = 8}}, .role = static_cast<Role>(200)}};
  EXPECT_EQ(shown(decoded(header() + unknown + stack + unknown)), shown(known));
}

TEST(Codec, RefusesMalformedBlocks) {
  EXPECT_EQ(error_of([] { decoded(text(2, "p")); }), "not a whynan trace");
  EXPECT_EQ(error_of([] { decoded(header() + text(6, whole(3, 1))); }), "field 3 has the wrong type");
  EXPECT_THAT(error_of([] { decoded(header() + text(6, "long").substr(0, 3)); }), HasSubstr("malformed"));
}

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
      const auto* late = std::get_if<LateResult>(&record);
      seen.push_back(late != nullptr ? late->sequence : std::get<Event>(record).sequence);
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
    writer.add(LateResult{.sequence = 4});
    writer.flush_events();
  }
  Trace trace = read_trace(folder);
  EXPECT_EQ(trace.journals.size(), 2);
  EXPECT_EQ(trace.journals.at("p1").process.rank, 1);
  EXPECT_EQ(trace.journals.at("p").progress.ops, 2);
  EXPECT_THAT(sequences(trace), ElementsAre(5, 4));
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
    ASSERT_EQ(trace.damage.size(), size % frame == 0 ? 0 : 1);
    if (trace.damage.empty()) continue;
    EXPECT_EQ(trace.damage[0].what,
              "./p.journal from byte " + std::to_string(size - size % frame) + ": the last record is torn");
    EXPECT_FALSE(trace.damage[0].whole);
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
  EXPECT_EQ(shown(read_trace("out", "memory").journals.at("z").loss_scales), all);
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

TEST(Format, AVarianceNeedsNoSignCounts) {
  const Health health{
      .known = Health::kCount | Health::kNonFiniteCounts | Health::kMoments, .count = 4, .m2 = 8};
  std::string block = begin_block("p");
  append_record(block, LateResult{.health = health});
  double variance = 0;
  decode_block(block, [&](std::string_view, Record&& record) {
    variance = std::get<LateResult>(record).health.variance();
  });
  EXPECT_DOUBLE_EQ(variance, 2);
}

}  // namespace
}  // namespace whynan
