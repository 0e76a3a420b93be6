#pragma once

#include <memory>
#include <string_view>

#include "whynan/trace/records.h"

namespace whynan {

enum class Verdict : uint8_t { kHealthy, kWarning, kFault, kUnchecked };
enum class Severity : uint8_t { kNone, kWarning, kFault };

// Where magnitudes rose for many steps before a fault.
struct Growth {
  int64_t first_step = 0;
  int64_t last_step = 0;
  double from = 0;
  double to = 0;
  uint32_t site = 0;  // where they rose first
};

// One stop on the way from a birth to its sink.
struct Stop {
  std::string text;
  std::string file;
  int64_t line = 0;
};

// How a value left the rank of its birth.
struct Spread {
  Stop collective;
  std::vector<int64_t> ranks;  // that it reached, by that and any later one
};

// Of a finding by rounding: the result's relative error, and what is left once the line is widened.
struct RoundingError {
  double before = 0;
  double after = 0;
  std::string experiment;  // the same in words
};

// The relative error of one module's output in a run.
struct ModuleError {
  std::string name;
  Phase phase = Phase::kForward;
  double error = 0;
};

struct Finding {
  Severity severity = Severity::kFault;
  std::string cause;
  std::string op;
  Phase phase = Phase::kForward;
  std::optional<int64_t> step;
  int64_t rank = 0;
  Stack stack;
  std::string harm;  // what went wrong in the end, in a few words
  std::string explanation;
  std::string fix;
  bool inferred = false;
  Birth birth;
  std::vector<Stop> path;
  std::optional<Growth> growth;
  std::vector<int64_t> ranks;  // every one on which that line gave birth in that step
  std::optional<Spread> spread;
  std::string reproducer;  // the path of its script, if there is one
  std::optional<RoundingError> error;
  std::optional<int64_t> chart_step;  // the same step as the trainer's own charts show it
  bool is_of_training = false;        // no value is at fault; the stack's name, if any, is a parameter's
  std::string experiment;             // that has confirmed it, in words
  Shape rows;                         // of the batch, where a few are to blame
  Shape dataset_indices;              // of those
  std::string last_good;              // the paths of checkpoints, for a job that was not watched
  std::string first_bad;
};

// The state of a distributed job's ranks. Each list is sorted.
struct Roll {
  int64_t count = 0;
  std::vector<int64_t> missing;     // with no journal
  std::vector<int64_t> killed;      // or still running
  std::vector<int64_t> terminated;  // by SIGTERM
};

// A site whose non-finite values did no harm.
struct Ignored {
  std::string op;
  Phase phase = Phase::kForward;
  Stack stack;
  double value = 0;
  int64_t count = 0;
  std::string reason;
  std::string rule;  // of the policy
};

enum class Subject : uint8_t { kRun, kScan, kDiff };

struct History;
struct PostMortem;
struct PrecisionAdvice;
struct TensorTable;
struct TrainingHistory;

// The only input to renderers.
struct Report {
  Subject subject = Subject::kRun;
  Verdict verdict = Verdict::kUnchecked;
  std::vector<Finding> findings;  // the root cause first
  std::vector<Ignored> ignored;
  std::vector<Gap> unwatched;
  std::string cut_short;  // how, if the run was
  std::optional<int64_t> program_status;
  int64_t ops = 0;
  int64_t steps = 0;
  std::optional<int64_t> shadowed_ops;     // checked for rounding
  std::vector<ModuleError> module_errors;  // in the order in which they ran
  int64_t thinned_events = 0;
  bool is_running = false;
  bool has_raised = false;
  bool has_ranks = false;
  Roll ranks;
  std::string trace;                // or what was scanned or compared
  std::string summary;              // of a scan or a diff: what was checked, in a line
  std::vector<std::string> errors;  // input that could not be read; each names the file and the cause
  // Each is null unless it was asked for.
  std::shared_ptr<const TensorTable> tensors;
  std::shared_ptr<const PrecisionAdvice> precision;
  std::shared_ptr<const History> history;
  std::shared_ptr<const TrainingHistory> training;
  std::shared_ptr<const PostMortem> post_mortem;
};

std::string_view name_of(Subject subject);
std::string_view name_of(Verdict verdict);
std::string_view name_of(Severity severity);
std::string_view name_of(Phase phase);
std::string_view name_of(BirthKind kind);

}  // namespace whynan
