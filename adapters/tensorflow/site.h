#pragma once

#include "whynan/record/values.h"

namespace whynan::tf_adapter {

// What one of TensorFlow's op types does with values.
struct OpType {
  enum Kind : uint8_t {
    kIgnored,  // it reads no value, or passes on the very same memory
    kComputes,
    kConstant,
    kArrives,        // from outside the graph
    kFillsPipeline,  // of tf.data
    kStores,         // into a list, or out of one
    kReads,          // a variable
    kWrites,
    kAsserts,
    kCalls,  // another graph, which was not inlined
  };

  // The reference stays valid.
  static const OpType& of(std::string_view type);

  Kind kind = kIgnored;
  const Op* op = nullptr;
  bool passes_values = true;    // unlike an op that gives only a shape or a comparison
  bool gives_variance = false;  // at kVarianceSlot, by whose root it has divided its input

  // Whether a write can make a non-finite value of finite ones, so that the variable has to be read back.
  [[nodiscard]] bool needs_read_back(DType dtype) const;
  // The same for one write, by the largest of its terms.
  [[nodiscard]] bool may_overflow_by(DType dtype, double largest) const;
  // Whether a non-finite input can do harm though no output is of floats.
  [[nodiscard]] bool judges_inputs() const;

  enum Arithmetic : uint8_t { kNone, kAdds, kScales, kOptimizes } arithmetic = kNone;
};

inline constexpr int32_t kVarianceSlot = 2;

// What the variable of a write is to the program.
struct Variable {
  // kLoweredScale is that of a loss scaler, as it skips a step.
  enum Use : uint8_t { kOther, kParameter, kStepCounter, kLoweredScale };

  std::optional<SinkKind> sink;
  std::string name;
  Use use = kOther;
  TrainingTracker::Optimizer optimizer;  // of a step counter

  // Whether a write to it matters even if it holds no floats.
  [[nodiscard]] bool counts_steps() const { return use == kStepCounter || use == kLoweredScale; }
};

// One op of a graph, or of an eager program.
struct OpSite {
  const OpType* type = nullptr;
  Place place;
  Variable variable;
  bool is_loss = false;
  bool takes_outcome = false;    // of a comparison, a sort or a call, or what ops on integers made of one
  bool is_loop_test = false;     // it gives a loop's condition
  bool checks_gradient = false;  // for a loss scaler
  bool counts_late = false;      // nothing orders a graph's step counter after the rest of its step
  int64_t order = 0;             // in which the program made it

  // For a call that is not inlined: the function, and the type of each input that is a variable, or else 0.
  std::string function;
  std::vector<int32_t> variable_types;
  bool needs_finite_values = false;  // of that call too, for a spot check or to see a loss scale fall

  // Whether it has nothing to do while every value is finite.
  [[nodiscard]] bool is_idle_when_finite() const;
};

// Gives the op the name that the program knows it by, where the graph optimiser has put another in its place.
const Op& op_as_written(const OpType& written, const OpType& run);

// Tells the recorder of an op that has run. The outputs of a write are its variables, if those were read
// back.
void follow(const OpSite& site, const Place& place, std::span<Value> inputs, std::span<Value> outputs);

// Whether an overflow has gone into a variable whose writes are not judged, such as the count of a metric.
// From then on, a divisor needs a check though it comes straight from a variable.
bool has_stored_overflow();

// For a call whose ops are not followed: all that its function writes.
void report_whole_call(const std::vector<Variable>& written, bool takes_gradient);
// After a graph has run.
void report_end_of_graph();

// Records that something went unwatched by a fault of whynan's.
void note_failure(std::string_view reason);

// For a new recording.
void forget_stored_values();

}  // namespace whynan::tf_adapter
