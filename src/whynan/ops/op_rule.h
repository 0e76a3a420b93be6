#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "whynan/trace/records.h"

// All that whynan knows of an op stands in one row, an OpRule. The rows are in this folder, one file a
// family.
//
// An adapter asks `neutral_name` for the name under which its runtime's op is stored and shown. Lineage, the
// choice of probes and the causes then go by that name's row, and so treat all runtimes alike. An op with no
// row is still followed, by running it again, and gets a general explanation.
namespace whynan {

// A namespace of their own, since `using enum` with `|` crashes clang 14.
namespace op_flag {
enum Flag : uint32_t {
  kElementwise = 1U << 0,  // an output element depends on the broadcast inputs at its index alone
  kMoves = 1U << 1,        // it only copies or picks elements
  kSelects = 1U << 2,      // elementwise, and a boolean operand picks one of the others
  kOverwrites = 1U << 3,   // in place, it does not read its target
  kTemplate = 1U << 4,     // its first operand only gives a shape
  kAllocates = 1U << 5,    // its output is uninitialised
  kIntroduces = 1U << 6,   // its output was filled outside the runtime
  kArithmetic = 1U << 7,   // finite operands can only overflow
  kHasPoles = 1U << 8,     // finite operands can only hit a pole or leave its domain
  kDivides = 1U << 9,      // an infinite operand may give 0, and a zero is a pole
  kNormalisesRow = 1U << 10,
  kLoss = 1U << 11,
  kDecides = 1U << 12,  // the order or size of its inputs picks an index or a sample
  kSortsNanLast = 1U << 13,
  kCasts = 1U << 14,
  kCompares = 1U << 15,
  kTests = 1U << 16,     // it asks for NaN or infinity
  kReplaces = 1U << 17,  // it puts numbers in the place of NaN and infinity
  kClamps = 1U << 18,
  kEscapes = 1U << 19,
  kExponential = 1U << 20,
  kUnderflows = 1U << 21,  // a zero that it gives is usually a tiny number
  kContracts = 1U << 22,   // a matrix product or a convolution: what a layer is made of
  kKeepsMasks = 1U << 23,  // a mask that it meets is, as a rule, still one afterwards
  kExchanges = 1U << 24,   // it sends its inputs to other ranks, and fills its outputs some time later
  kMeasures = 1U << 25,    // a norm: what it divides is about as large as its input
  kNeverMasks = 1U << 26,  // its overflow is a quantity that grew, and no large number that stood for -inf
  kLogarithm = 1U << 27,
  kPicksLargest = 1U << 28,
  kFactorises = 1U << 29,  // it may refuse a matrix that is singular, or not positive definite
  kEndsLoop = 1U << 30,    // a loop of a graph has ended, since its operand is false
  kLooksUp = 1U << 31,     // it picks rows of a table, by indices that are data
};
}  // namespace op_flag

// The part of a rule that lineage needs for each call.
struct OpTraits {
  uint32_t flags = 0;
  int divisor = -1;  // for kDivides, the operand whose zero is the pole
  // For a few elementwise ops of one or two operands, whose options cannot change the result. A
  // call with a third, such as a factor for one of the terms, has none.
  double (*formula)(double, double) = nullptr;
  // It divides its first operand by a norm. With several results, the last is the inverse of that norm.
  bool divides_by_norm = false;
  bool asserts_on_gpu = false;  // on a NaN, after which the program has lost its GPU
  bool checks_values = false;   // it raises an error at a value that is not finite
  bool is_opaque = false;       // unknown code, which may test a value, decide by it or hand it on
  bool subtracts = false;
  bool depends_on_type = false;  // in a wider type it would take another step or cut-off
  bool picks_basis = false;  // the matrices that it gives could have other signs or pivots, and be as right
  bool gives_integers = false;  // by rounding or binning its operand, whatever the type of its result
  int picking_operand = -1;     // one that only picks elements of another, as in the derivative of a ReLU

  [[nodiscard]] bool is(uint32_t any_of) const { return (flags & any_of) != 0; }
};

// Why a value was born, and what cures it. `why` and `fix` may use the fields of `fill_in` in
// blame/causes.cc.
struct Explanation {
  std::string_view cause;  // a name in docs/causes.md
  std::string_view why;
  std::string_view fix;
};

// Each list of names is separated by spaces.
struct OpRule {
  // The ops that follow this rule. One with `*` in it is a pattern, which counts if no row has the very name.
  std::string_view names;
  OpTraits traits;
  // What each runtime calls the first of them, where that differs. These come before any row's `names`.
  std::string_view torch;       // with no underscore at either end
  std::string_view tensorflow;  // in snake case, with no version
  std::string_view jax;
  std::string_view onnx;  // as in the model, and only where its snake case is not the name
  // For each way in which it gives birth. Where one is empty, the traits choose the explanation.
  Explanation nan;
  Explanation pole;
  Explanation overflow;
  Explanation slope;  // in its derivative
};

std::string neutral_name(Runtime runtime, std::string_view op);
// An empty rule if there is none.
const OpRule& op_rule(std::string_view neutral_name);
inline OpTraits op_traits(std::string_view neutral_name) { return op_rule(neutral_name).traits; }

}  // namespace whynan
