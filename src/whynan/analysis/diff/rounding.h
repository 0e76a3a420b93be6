#pragma once

#include <span>

#include "whynan/analysis/diff/align.h"
#include "whynan/analysis/diff/values.h"

// How far rounding alone may take two runs apart. A worst-case bound would allow anything after a few layers,
// so the estimate starts anew at each op, from the differences that its inputs really showed.
namespace whynan::diff {

struct Noise {
  DType coarsest = DType::kUnknown;  // of the types that the value has passed through
  double drift = 0;                  // its likely relative error
  double magnitude = 0;
  bool is_exact = true;  // both runs have done the same to it, with the same results

  void add(const Noise& other);
};

struct Operand {
  Noise noise;
  int64_t elements = 0;
};

struct Allowance {
  double tolerance = 0;
  double drift = 0;  // of the output
};

// `noise` is that of all the operands, and `site_drift` what the op's site has shown before.
Allowance allow(const RanOp& op, const Output& output, std::span<const Operand> operands, const Noise& noise,
                const Distance& distance, double site_drift);
// For an op that neither cancels nor amplifies.
double plain_tolerance(const RanOp& op, const Noise& noise);

// What rounding may do out of the blue once two runs are no longer exact, with no change to the program.
double sudden_error(const RanOp& op, DType coarsest);

// Below this, a value has lost most of its digits in that type.
double flush_limit(DType dtype);
bool is_narrow(DType dtype);
// Whether the same inputs may give other bits, as a sum does on another number of threads.
bool may_round(const RanOp& op);

}  // namespace whynan::diff
