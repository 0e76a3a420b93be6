#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "whynan/health/distribution.h"
#include "whynan/health/health.h"
#include "whynan/tensor/tensor_view.h"

// The records of a trace; trace.proto specifies them. Every enum's numbers are stored.
namespace whynan {

inline constexpr uint32_t kTraceVersion = 1;

enum class Level : uint8_t { kUnknown = 0, kOps = 1, kFull = 2, kSentinel = 3, kShadow = 4 };
enum class Runtime : uint8_t { kTorch = 0, kTensorFlow = 1, kJax = 2, kOnnx = 3 };
enum class Phase : uint8_t { kForward = 0, kBackward = 1, kOptimizer = 2, kInput = 3 };

// The launcher's account of the whole run, written at its start and again at its end.
struct Run {
  std::vector<std::string> command;
  std::optional<int64_t> exit_status;
  int64_t signal = 0;
};

struct Process {
  int64_t pid = 0;
  int64_t rank = 0;
  Level level = Level::kUnknown;
  bool forked = false;
  int64_t ranks = 0;  // of the distributed job that it has joined; 0 for any other process
};

struct Frame {
  std::string file;
  int64_t line = 0;
  std::string function;
  std::string source;
  bool library = false;  // installed code, not the user's own
};

// What a runtime was doing, as far as its call stack shows.
enum class Role : uint8_t { kPlain = 0, kEngine = 1, kOptimizer = 2, kLoading = 3 };

// What the syntax tree says of a stack's statements.
struct SourceFacts {
  // The innermost statement has such a literal, or a name that is bound to one.
  bool writes_infinity = false;
  bool writes_nan = false;
  // What the program goes on to do with the value of its own innermost statement.
  bool is_dropped = false;  // it leaves the non-finite elements out, or replaces them
  bool is_tested = false;
  bool is_used = false;       // with those elements still in it
  bool is_loop_test = false;  // the statement is the condition of a loop
  bool is_retried = false;    // a loop tests the value, and tries again until it is finite
  bool operator==(const SourceFacts&) const = default;
};

struct Stack {
  uint32_t id = 0;
  std::vector<Frame> frames;  // innermost first
  std::string name;           // module path or graph node
  Role role = Role::kPlain;
  std::string following;  // the lines after the user's innermost one; only release 0.1.0 wrote them
  Runtime runtime = Runtime::kTorch;
  SourceFacts source;

  [[nodiscard]] bool names_node() const {
    return runtime == Runtime::kTensorFlow || runtime == Runtime::kOnnx;
  }
  // A node's name is its scope and then its op.
  [[nodiscard]] std::string module() const { return names_node() ? name.substr(0, name.rfind('/')) : name; }
  // The innermost frame of the user's own code, or else the innermost of all; null with no frames.
  [[nodiscard]] const Frame* user_frame() const;
};

// The op of a site whose record does not say.
inline constexpr std::string_view kUnknownOp = "unknown";

// The op of a birth that a compiled program gave, and its replay did not.
inline constexpr std::string_view kCompiledOp = "compiled_code";
// The op of one call of a torch.compile region. A birth there is one that no replay could look for.
inline constexpr std::string_view kCompiledCallOp = "compiled_call";

struct Site {
  uint32_t id = 0;
  uint32_t stack = 0;
  std::string op;  // in a built-in backward pass, this and the stack are those of the forward op
  Phase phase = Phase::kForward;
  std::string inner_op;  // there, the op that really ran
};

struct ValueId {
  uint64_t storage = 0;
  uint64_t version = 0;
  bool operator==(const ValueId&) const = default;
};

// A stored histogram counts at most about this many of a tensor's values.
inline constexpr int64_t kHistogramSample = 16384;

struct Output {
  ValueId value;
  DType dtype = DType::kUnknown;
  std::optional<Shape> shape;
  Health health;
  std::optional<uint64_t> hash;
  std::optional<Histogram> histogram;
  bool flagged = false;  // some value is not finite, and nothing says how
};

struct Event {
  uint64_t sequence = 0;
  uint32_t site = 0;
  std::optional<int64_t> step;
  std::vector<ValueId> inputs;
  std::vector<Output> outputs;
};

enum class BirthKind : uint8_t {
  kUnknown = 0,
  kLiteral = 1,
  kExternal = 2,
  kUninitialised = 3,
  kOverflow = 4,
  kPole = 5,
  kDomain = 6,
  kUnrecorded = 7,   // the site is where the value was first seen
  kReceived = 8,     // the site is the collective that brought it
  kUnchecked = 9,    // in an op that the level or a filter left out; the site is where it was first seen
  kUnrepeated = 10,  // the site last wrote it, and a replay did not give it again
  kRefused = 11,     // no value: the op raised an error at a singular matrix
};

// Names one collective or message alike on every rank that takes part, with no clock.
struct Exchange {
  std::string channel;  // a group of ranks, or one direction between two of them
  int64_t turn = 0;     // from 1
  auto operator<=>(const Exchange&) const = default;
};

// How much of a birth's tensor was recorded. Without an element, its shape is just the number of elements;
// with only a flag, its value is a guess.
enum class BirthDetail : uint8_t { kElement = 0, kCounts = 1, kFlag = 2 };

// One input of the op that gave birth.
struct Evidence {
  std::optional<double> value;    // at the first bad index, if the op is elementwise and kept it
  DType dtype = DType::kUnknown;  // unknown for a scalar argument
  Health health;
  uint32_t producer = 0;  // the site that last wrote it
};

struct Birth {
  uint64_t id = 0;
  uint64_t sequence = 0;
  uint32_t site = 0;
  std::optional<int64_t> step;
  BirthKind kind = BirthKind::kUnknown;
  double value = 0;
  DType dtype = DType::kUnknown;
  Shape shape;
  Shape index;  // of the first bad element
  int64_t count = 0;
  std::vector<Evidence> operands;
  std::optional<double> true_value;  // the same op in float64
  bool inferred = false;             // the kind was not observed at the bad index
  std::vector<uint32_t> masks;       // sites of the infinities that this op made harmful
  BirthDetail detail = BirthDetail::kElement;
  Shape iteration;  // of each loop of the runtime's around it, from 0, the outermost first
  std::optional<Exchange> received;
  std::string file;  // for a value that was loaded, where that is known
  std::string key;
};

struct Hop {
  uint32_t site = 0;
  double value = 0;
  std::vector<double> operands;  // where an elementwise op changed the value
};

enum class SinkKind : uint8_t {
  kUnknown = 0,
  kLoss = 1,
  kWeight = 2,
  kOptimizerState = 3,
  kBuffer = 4,
  kGradient = 5,  // as an optimizer or a loss scaler receives it
  kDecision = 6,
  kEscape = 7,
  kWrongZero = 8,
  kErased = 9,
  kSaturated = 10,
  kTest = 11,
  kException = 12,  // raised by an op, and perhaps caught
  kHandoff = 13,    // to another process, where it is a value from outside
  kCrash = 14,
  kLatent = 15,    // in a rehearsal alone: the real run computed in a wider type
  kSent = 16,      // to other ranks, whose births name the same exchange
  kCompared = 17,  // the outcome of comparing it left the runtime
  kFiltered = 18,  // the outcome of comparing it picked elements
};

// Whether the program meant a value; see lineage/intent.h.
enum class Intent : uint8_t {
  kComputed = 0,
  kMarker = 1,  // placed, as NaN is for "missing", and not yet computed with
  kMask = 2,    // an infinity that the program wrote
  kSilenced = 3,
  kComputedMask = 4,  // -inf from log(0), or from a large negative number in a narrow type
  kLoadedNan = 5,     // a marker, but from a weight file
};

// Once a site has harmed one kind of sink this often, most further such sinks are left out.
inline constexpr int64_t kMaxRepeatedSinks = 128;

struct Sink {
  uint64_t birth = 0;
  uint64_t sequence = 0;
  uint32_t site = 0;
  std::optional<int64_t> step;
  SinkKind kind = SinkKind::kUnknown;
  double value = 0;
  std::vector<Hop> path;
  int64_t elements = 0;  // of the tensor that arrived
  std::string name;      // of the first tensor hit
  int64_t tensors_hit = 0;
  int64_t tensors = 0;
  bool through_derivative = false;
  bool spread = false;          // it passed an op that mixes elements
  bool tested = false;          // the program looked for it
  bool differentiable = false;  // it arrived attached to a graph, as a loss would
  std::optional<double> true_value;
  int64_t time = 0;             // microseconds since 1970
  bool entered_layers = false;  // the forward pass took its birth through a matrix product
  bool inferred = false;        // the harm was estimated, or another birth shared the value's tensor
  int64_t exchanges = 0;        // that the process had begun, which orders harm between ranks
  std::optional<Exchange> sent;
  Intent intent = Intent::kComputed;
  int64_t bad_elements = 0;  // of `elements`; 0 if they were not counted
  bool recurs = false;  // many single numbers that were computed from this one birth have failed a condition
};

// Written when a loss scaler is first met, and for each step that it skips.
struct LossScale {
  int64_t step = 0;
  double scale = 0;
  bool skipped = false;
};

enum class AlertKind : uint8_t { kUnknown = 0, kGrowth = 1, kFallingScale = 2, kFlushedGradients = 3 };

// An early warning: every value is still finite, and the trend will not leave it so.
struct Alert {
  AlertKind kind = AlertKind::kUnknown;
  uint64_t sequence = 0;
  uint32_t site = 0;  // where it began
  int64_t step = 0;
  int64_t first_step = 0;
  double from = 0;  // the magnitude, the scale or the share of zeros, at each of those steps
  double to = 0;
  DType dtype = DType::kUnknown;
  uint32_t limit_site = 0;            // where the type's range will be left first
  std::optional<int64_t> limit_step;  // and when, at this rate
};

// A script that gives a birth's value again.
struct Reproducer {
  uint64_t birth = 0;
  std::string folder;  // inside the trace's
};

// Where rounding error was judged.
enum class RoundingSink : uint8_t {
  kUnknown = 0,
  kResult = 1,  // the program read it
  kLoss = 2,
  kGradient = 3,
  kRanking = 4,      // the input of an argmax, a top-k, a sort or a sampler
  kOutcome = 5,      // of a comparison, or of rounding to integers
  kAccumulator = 6,  // as it stood when a sample of passes ended
  kInnerValue = 7,   // the last one of a pass that there was memory to reach
};

// How the digits were lost.
enum class RoundingKind : uint8_t {
  kUnknown = 0,
  kStored = 1,        // in holding a value in its type
  kCancellation = 2,  // the same, and a subtraction then left little else
  kUnderflow = 3,
  kAccumulation = 4,  // a little at each of many additions
  kUpdates = 5,       // the same, for the updates of weights
  kInsideOp = 6,
  kOverflow = 7,  // whose infinity left no trace but a wrong number
};

// A line whose rounding has spoilt a result, as a replay with only that line widened has shown.
struct Rounding {
  uint64_t sequence = 0;
  std::optional<int64_t> step;
  uint32_t site = 0;
  RoundingKind kind = RoundingKind::kUnknown;
  DType dtype = DType::kUnknown;
  double magnitude = 0;    // the largest true value at the site
  uint32_t amplifier = 0;  // the site that made the error grow most, if it is another
  RoundingSink sink = RoundingSink::kUnknown;
  uint32_t sink_site = 0;
  double error = 0;  // relative
  double error_after = 0;
  std::vector<uint32_t> other_sites;  // of the lines that had to be widened with it
};

struct SiteError {
  uint32_t site = 0;
  double error = 0;
};

// Relative errors by module, for one result. Each module is named by one of its sites.
struct RoundingProfile {
  uint32_t sink_site = 0;
  double error = 0;  // of the result
  // If unknown, each error is that of the module's output in the run. Otherwise it is the error in the
  // result if only that module were in this type.
  DType as = DType::kUnknown;
  std::vector<SiteError> modules;
  // With `as`: how many of the first modules have to stay wide, and the error that is left then.
  int64_t kept = 0;
  double error_after = 0;
};

// One or more steps of one optimizer, from `step` on. A figure is absent if none of them gave it.
struct StepSummary {
  int64_t optimizer = 0;  // from 0, in the order of their first steps
  int64_t step = 0;
  int64_t steps = 0;
  std::optional<double> loss;  // the mean
  std::optional<double> highest_loss;
  std::optional<double> rate;           // the last
  std::optional<double> gradient_norm;  // the highest; this and the next are estimated from a sample
  std::optional<double> update_size;    // the norm of an update over that of the weights
};

// What the sampled elements of one parameter have shown.
struct ParameterSummary {
  std::string name;
  DType dtype = DType::kUnknown;
  int64_t elements = 0;
  int64_t sampled_steps = 0;
  double size = 0;  // these three are root mean squares
  double gradient_size = 0;
  double update_size = 0;
  double moved_share = 0;       // of the elements, in an average step
  double lost_share = 0;        // of the norm of all its updates, by rounding
  double largest_step = 0;      // over the rate
  bool is_replicated = false;   // the framework keeps it alike on all ranks
  bool is_sharded = false;      // each rank has another part of it
  bool is_set_by_hand = false;  // it has changed between two steps
};

// Each replaces that optimizer's table before it. A parameter keeps its place.
struct ParameterTable {
  int64_t optimizer = 0;
  std::vector<ParameterSummary> parameters;
};

// On a rank, a hash of each parameter in the table as a step began, and of its gradient; 0 if that is zero.
struct ParameterHashes {
  int64_t optimizer = 0;
  int64_t step = 0;
  Shape weights;
  Shape gradients;
};

// In the order in which they are reported, since the earlier ones cause the later.
enum class SymptomKind : uint8_t {
  kUnknown = 0,
  kUpdateTooLarge = 1,
  kReplicaDrift = 2,  // never stored: it shows only between journals
  kUpdateRoundedAway = 3,
  kNeverUpdated = 4,
  kLossSpike = 5,
  kDivergence = 6,
};

enum class SymptomReason : uint8_t {
  kUnknown = 0,
  kNoOptimizer = 1,     // it gets a gradient, and no optimizer has it
  kCutOff = 2,          // the loss depends on it by a way that has no derivative
  kNoStep = 3,          // it gets a gradient, and its optimizer never steps with one
  kNoMovement = 4,      // the optimizer steps, and nothing moves
  kBatch = 5,           // the weights were sound when the loss jumped
  kUpdate = 6,          // the update before had made them worse
  kSwampedState = 7,    // the batch's gradient has filled the optimizer's second moment
  kStaleGradients = 8,  // they are not cleared between steps
  kZeroStart = 9,       // it and its neighbour are all 0, so each has no gradient for the other
};

// Training that is finite and has gone wrong. A later one with the same kind and optimizer replaces it.
struct Symptom {
  SymptomKind kind = SymptomKind::kUnknown;
  int64_t optimizer = 0;
  bool is_withdrawn = false;
  uint64_t sequence = 0;
  int64_t step = 0;   // at which it began
  uint32_t site = 0;  // of the update, or of the backward pass
  SymptomReason reason = SymptomReason::kUnknown;
  std::string name;  // of the worst parameter
  DType dtype = DType::kUnknown;
  int64_t affected = 0;  // of so many parameters
  int64_t parameters = 0;
  // The loss before, at its worst and afterwards; or the rate and a step; or a step, the type's spacing and
  // the share that is lost. For a swamped state, `after` is the number of steps that this lasts.
  double usual = 0;
  double found = 0;
  double after = 0;
  Shape rows;             // of the batch
  Shape dataset_indices;  // of those rows
  double gradient = 0;    // the norm of the last layer's, with and without those rows
  double gradient_without_rows = 0;
};

// From `step` on, the trainer's own charts count from `shown`.
struct ChartStep {
  int64_t step = 0;
  int64_t shown = 0;
};

struct Gap {
  std::string what;
  int64_t count = 0;
  bool whole = false;  // a whole runtime or device: no run with such a gap is healthy
};

struct BirthCount {
  uint32_t site = 0;
  int64_t count = 0;
};

// Running totals; each replaces the one before.
struct Progress {
  int64_t ops = 0;
  int64_t steps = 0;
  bool trains = false;  // whether steps mean anything in this process
  bool finished = false;
  int64_t lost_events = 0;
  std::vector<Gap> gaps;
  std::vector<BirthCount> births;
  bool terminated = false;     // SIGTERM ended it, after this was written
  int64_t thinned_events = 0;  // old ones, dropped to keep the trace within its cap
  bool has_optimizer = false;
  uint64_t last_finite_loss = 0;        // its sequence number, if it came after a birth
  bool raised = false;                  // the program ended in an exception
  std::optional<int64_t> shadowed_ops;  // checked for rounding; absent at a level that checks none
};

// The position in this list, plus kFirstRecordField, is the stored field number: add at the end.
using Record =
    std::variant<Run, Process, Stack, Site, Event, Birth, Sink, LossScale, Progress, Alert, Reproducer,
                 Rounding, RoundingProfile, StepSummary, ParameterTable, ParameterHashes, Symptom, ChartStep>;

}  // namespace whynan
