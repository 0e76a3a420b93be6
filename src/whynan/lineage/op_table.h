#pragma once

#include <cstdint>
#include <string_view>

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
};
}  // namespace op_flag

// What lineage knows of an op, by its neutral name. An op with no trait is followed all the same, by running
// it again.
struct OpTraits {
  uint32_t flags = 0;
  int divisor = -1;  // for kDivides, the operand whose zero is the pole
  // For a few elementwise ops of one or two operands, whose options cannot change the result. A
  // call with a third, such as a factor for one of the terms, has none.
  double (*formula)(double, double) = nullptr;

  [[nodiscard]] bool is(uint32_t any_of) const { return (flags & any_of) != 0; }
};

OpTraits op_traits(std::string_view neutral_name);

}  // namespace whynan
