#pragma once

#include <limits>

#include "whynan/formats/onnx/program.h"

// How large a node's result can be, from how large its operands can be.
namespace whynan::onnx {

// What a value can hold. By default, anything.
struct Bound {
  double largest = std::numeric_limits<double>::infinity();  // of its finite magnitudes
  bool may_be_nan = true;
  bool may_be_infinite = true;
  // Of a stored tensor alone.
  double least = 0;  // if it is small, and positive throughout
  const Stored* stored = nullptr;
};

enum class Growth : uint8_t {
  kUnknown,
  kPasses,  // it is one of its operands, as the result of a branch is
  kPicks,   // its elements are those of its operands, or smaller
  kClips,   // to the second and third operand
  kSums,    // element by element
  kMultiplies,
  kDivides,         // by a stored tensor
  kScales,          // by stored statistics: a batch norm at inference
  kBlends,          // a mean, an interpolation or an activation, which at most doubles
  kReduces,         // a sum along an axis
  kContracts,       // a product of matrices or a convolution, and its bias
  kContractsBytes,  // the same for 8-bit integers
  kQuantises,       // the scale that maps its operand to 8 bits
  kSaturates,       // to 1
  kNormalises,
};

inline bool may_be_float(const graph::Type& type) {
  return type.kind == graph::Type::kUnknown || is_inexact(type.dtype);
}

// Of one of its outputs. An op that is not listed can give anything.
Growth growth_of(const Step& step, size_t slot);

// An operand that is omitted, or that only steers as an index does, is empty. `step` may be null for kPasses.
Bound bound_after(Growth growth, const Step* step, std::span<const std::optional<Bound>> operands,
                  DType result);

}  // namespace whynan::onnx
