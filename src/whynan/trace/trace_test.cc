#include "whynan/trace/records_test.h"

namespace whynan {
namespace {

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
  const Health back =
      std::get<Event>(decoded(encoded({Event{.outputs = {{.health = health}}}})).at(0)).outputs.at(0).health;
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
      Event{.outputs = {{.value = value, .health = health}}},
      message(7, {message(5, {id(1), message(4, {whole(1, 255), whole(2, 1), whole(3, 21), real(4, 9),
                                                 whole(5, 1), whole(6, 2), whole(7, 3), whole(8, 4),
                                                 whole(9, 5), whole(10, 6), whole(11, 7), real(12, -8),
                                                 real(13, 8.5), real(14, 0.5), real(15, 2)})})}));
  expect_stored_as(Event{.outputs = {{.health = {.has_neg_inf = true}}}},
                   message(7, {message(5, {text(1, ""), text(4, whole(2, 4))})}));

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
                   message(8, {whole(1, 21), whole(2, 22), whole(3, 23), whole(4, 24), whole(5, 5),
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
      message(9, {whole(1, 21), whole(2, 22), whole(3, 23), whole(4, 24), whole(5, 4), real(6, 0.5),
                  message(7, {whole(1, 25), real(2, 1.5), real(3, 0), real(3, 2)}), whole(8, 26),
                  text(9, "w"), whole(10, 27), whole(11, 28), real(16, 2.5), whole(17, 29)}));
  expect_stored_as(Sink{.through_derivative = true}, text(9, whole(12, 1)));
  expect_stored_as(Sink{.spread = true}, text(9, whole(13, 1)));
  expect_stored_as(Sink{.tested = true}, text(9, whole(14, 1)));
  expect_stored_as(Sink{.differentiable = true}, text(9, whole(15, 1)));
  expect_stored_as(Sink{.entered_layers = true}, text(9, whole(18, 1)));
  expect_stored_as(Sink{.inferred = true}, text(9, whole(19, 1)));
  expect_stored_as(LossScale{.step = 7, .scale = 0.5, .skipped = true},
                   message(10, {whole(1, 7), real(2, 0.5), whole(3, 1)}));
  expect_stored_as(Progress{.ops = 21,
                            .steps = 22,
                            .trains = true,
                            .lost_events = 23,
                            .gaps = {{.what = "g", .count = 24, .whole = true}},
                            .births = {{.site = 25, .count = 26}}},
                   message(11, {whole(1, 21), whole(2, 22), whole(3, 1), whole(5, 23),
                                message(6, {text(1, "g"), whole(2, 24), whole(3, 1)}),
                                message(7, {whole(1, 25), whole(2, 26)})}));
  expect_stored_as(Progress{.finished = true}, text(11, whole(4, 1)));
}

template <class Enum>
bool count_from_zero(std::initializer_list<Enum> values) {
  int number = 0;
  return std::all_of(values.begin(), values.end(),
                     [&](Enum one) { return static_cast<int>(one) == number++; });
}

TEST(Format, FieldNumbersForDumpsAndHistograms) {
  expect_stored_as(Stack{.runtime = Runtime::kTensorFlow}, message(5, {whole(6, 1)}));
  expect_stored_as(Birth{.iteration = {7}}, message(8, {text(16, "\7")}));
  expect_stored_as(Birth{.detail = BirthDetail::kFlag}, message(8, {whole(15, 2)}));
  const Output output{.histogram = Histogram{{7}, {8}, 1, 2, 3, 4, 5}, .flagged = true};
  const std::string histogram = message(
      6, {text(1, "\7"), text(2, "\10"), real(3, 1), real(4, 2), real(5, 3), real(6, 4), whole(7, 5)});
  expect_stored_as(Event{.outputs = {output}},
                   message(7, {message(5, {text(1, ""), text(4, ""), histogram, whole(7, 1)})}));
}

TEST(Format, FieldNumbersForLongRuns) {
  expect_stored_as(Progress{.terminated = true, .thinned_events = 7},
                   message(11, {whole(8, 1), whole(9, 7)}));
  expect_stored_as(Alert{.kind = AlertKind::kFallingScale,
                         .sequence = 21,
                         .site = 22,
                         .step = 23,
                         .first_step = 24,
                         .from = 0.5,
                         .to = 1.5,
                         .dtype = DType::kFloat16,
                         .limit_site = 25,
                         .limit_step = 0},
                   message(12, {whole(1, 2), whole(2, 21), whole(3, 22), whole(4, 23), whole(5, 24),
                                real(6, 0.5), real(7, 1.5), whole(8, 3), whole(9, 25), whole(10, 0)}));
  expect_stored_as(Reproducer{.birth = 7, .folder = "f"}, message(13, {whole(1, 7), text(2, "f")}));
}

TEST(Format, FieldNumbersForTraining) {
  expect_stored_as(StepSummary{.optimizer = 7,
                               .step = 8,
                               .steps = 9,
                               .loss = 0.0,
                               .highest_loss = 1,
                               .rate = 2,
                               .gradient_norm = 3,
                               .update_size = 4},
                   message(16, {whole(1, 7), whole(2, 8), whole(3, 9), real(4, 0), real(5, 1), real(6, 2),
                                real(7, 3), real(8, 4)}));
  const ParameterSummary parameter{.name = "w",
                                   .dtype = DType::kFloat16,
                                   .elements = 8,
                                   .sampled_steps = 9,
                                   .size = 1,
                                   .gradient_size = 2,
                                   .update_size = 3,
                                   .moved_share = 4,
                                   .lost_share = 5,
                                   .largest_step = 6,
                                   .is_replicated = true};
  expect_stored_as(
      ParameterTable{.optimizer = 7,
                     .parameters = {parameter, {.is_sharded = true}, {.is_set_by_hand = true}}},
      message(17, {whole(1, 7),
                   message(2, {text(1, "w"), whole(2, 3), whole(3, 8), whole(4, 9), real(5, 1), real(6, 2),
                               real(7, 3), real(8, 4), real(9, 5), real(10, 6), whole(11, 1)}),
                   text(2, whole(12, 1)), text(2, whole(13, 1))}));
  expect_stored_as(ParameterHashes{.optimizer = 7, .step = 8, .weights = {1, 2}, .gradients = {3, 4}},
                   message(18, {whole(1, 7), whole(2, 8), text(3, "\1\2"), text(4, "\3\4")}));
  expect_stored_as(
      Symptom{.kind = SymptomKind::kLossSpike,
              .optimizer = -1,
              .is_withdrawn = true,
              .sequence = 21,
              .step = 22,
              .site = 23,
              .reason = SymptomReason::kUpdate,
              .name = "w",
              .dtype = DType::kFloat16,
              .affected = 24,
              .parameters = 25,
              .usual = 1,
              .found = 2,
              .after = 3,
              .rows = {1},
              .dataset_indices = {2},
              .gradient = 4,
              .gradient_without_rows = 5},
      message(19, {whole(1, 5), whole(2, -1), whole(3, 1), whole(4, 21), whole(5, 22), whole(6, 23),
                   whole(7, 6), text(8, "w"), whole(9, 3), whole(10, 24), whole(11, 25), real(12, 1),
                   real(13, 2), real(14, 3), text(15, "\1"), text(16, "\2"), real(17, 4), real(18, 5)}));
  expect_stored_as(ChartStep{.step = 7, .shown = 8}, message(20, {whole(1, 7), whole(2, 8)}));
  expect_stored_as(Birth{.file = "f", .key = "k"}, message(8, {text(18, "f"), text(19, "k")}));
}

TEST(Format, EnumNumbers) {
  using K = SymptomKind;
  EXPECT_TRUE(count_from_zero({K::kUnknown, K::kUpdateTooLarge, K::kReplicaDrift, K::kUpdateRoundedAway,
                               K::kNeverUpdated, K::kLossSpike, K::kDivergence}));
  using R = SymptomReason;
  EXPECT_TRUE(count_from_zero({R::kUnknown, R::kNoOptimizer, R::kCutOff, R::kNoStep, R::kNoMovement,
                               R::kBatch, R::kUpdate, R::kSwampedState, R::kStaleGradients}));
  using A = AlertKind;
  EXPECT_TRUE(count_from_zero({A::kUnknown, A::kGrowth, A::kFallingScale, A::kFlushedGradients}));
  EXPECT_TRUE(count_from_zero({Level::kUnknown, Level::kOps, Level::kFull, Level::kSentinel}));
  EXPECT_TRUE(count_from_zero({Phase::kForward, Phase::kBackward, Phase::kOptimizer, Phase::kInput}));
  EXPECT_TRUE(count_from_zero({Role::kPlain, Role::kEngine, Role::kOptimizer, Role::kLoading}));
  using B = BirthKind;
  EXPECT_TRUE(
      count_from_zero({B::kUnknown, B::kLiteral, B::kExternal, B::kUninitialised, B::kOverflow, B::kPole,
                       B::kDomain, B::kUnrecorded, B::kReceived, B::kUnchecked, B::kUnrepeated}));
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

TEST(Format, AVarianceNeedsNoSignCounts) {
  const Health health{
      .known = Health::kCount | Health::kNonFiniteCounts | Health::kMoments, .count = 4, .m2 = 8};
  std::string block = begin_block("p");
  append_record(block, Event{.outputs = {{.health = health}}});
  double variance = 0;
  decode_block(block, [&](std::string_view, Record&& record) {
    variance = std::get<Event>(record).outputs.at(0).health.variance();
  });
  EXPECT_DOUBLE_EQ(variance, 2);
}

}  // namespace
}  // namespace whynan
