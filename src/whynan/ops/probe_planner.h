#pragma once

#include <optional>
#include <string>
#include <vector>

#include "whynan/ops/op_rule.h"

// A compiled program shows only its results. Most non-finite values reach one, but a few ops can take such a
// value, do harm with it, and give finite results: these are the ops of which lineage/sink_finder.cc has
// something to say. An adapter describes its graph to a ProbePlanner, and checks the values that it names.
// One that cannot add checks to its graph asks for the `risk`, which sets how often calls are replayed.
namespace whynan {

// What a non-finite operand can do in an op, and not show in its results.
enum class Hazard : uint8_t {
  kNone,
  kEscape,      // it leaves the program
  kDecision,    // a NaN picks an index or a sample, or becomes an integer
  kTest,        // the program asks for it, and may skip or erase it
  kComparison,  // a NaN makes a comparison false
  kWrongZero,   // an overflow divides
  kSaturation,  // an overflow is clamped to the limit of its type
};

// The most that can happen in such an op, whatever its operands. `result` is the type of its last result.
Hazard hazard_of(const OpTraits& op, DType result = DType::kUnknown);

// How readily a graph hides harm.
enum class Risk : uint8_t {
  kNone,
  kRare,  // only an overflow of float32 or a wider type, which takes huge values
  kCommon,
};

class ProbePlanner {
 public:
  struct Value {
    DType dtype = DType::kUnknown;
    bool is_scalar = false;
    std::optional<double> constant;  // of a single number
    bool is_checked = false;         // an overflow in it has been judged already, as in a variable
  };

  struct Probe {
    size_t operand = 0;
    // The operand's value. For an overflow it may be an earlier one, which is often checked anyway: in Adam's
    // sqrt(v) + eps, it is v.
    size_t value = 0;
    Hazard hazard = Hazard::kNone;
  };

  // Values and ops are each numbered from 0. Ops may come in any order, and all come before any question.
  size_t add_value(Value value);
  size_t add_op(std::string neutral_name, OpTraits traits, std::vector<size_t> operands,
                std::vector<size_t> results);
  // The value leaves the graph, or ends a loop.
  void add_result(size_t value) { values_.at(value).is_result = true; }

  [[nodiscard]] std::vector<Probe> probes_of(size_t op) const;
  // Whether a comparison's outcome in this value can reach a result. One that only picks among numbers, as in
  // the derivative of ReLU, does no harm.
  [[nodiscard]] bool outcome_leaves(size_t value) const;
  [[nodiscard]] Risk risk() const;

 private:
  struct GraphValue : Value {
    std::optional<size_t> producer;
    std::vector<size_t> readers;
    bool is_result = false;
  };

  struct GraphOp {
    std::string name;
    OpTraits traits;
    std::vector<size_t> operands;
    std::vector<size_t> results;
  };

  [[nodiscard]] Hazard hazard_in(const GraphOp& op) const;
  [[nodiscard]] bool may_saturate(const GraphOp& op) const;
  [[nodiscard]] std::optional<double> constant_in(size_t value) const;
  [[nodiscard]] std::optional<size_t> source_of_overflow(size_t value) const;
  [[nodiscard]] std::optional<size_t> passed_operand(const GraphOp& op) const;

  std::vector<GraphValue> values_;
  std::vector<GraphOp> ops_;
};

}  // namespace whynan
