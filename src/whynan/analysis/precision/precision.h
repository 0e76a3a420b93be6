#pragma once

#include "whynan/blame/report.h"

namespace whynan {

// How one tensor of a file, or one module of a run, would fit a narrower type.
struct Fit {
  std::string name;
  double largest = 0;
  double headroom = 0;                 // the type's largest value over ours; below 1, it overflows
  std::optional<int64_t> overflowing;  // elements, where they were counted
  std::optional<int64_t> flushed;      // not zero now, and zero then
  int64_t elements = 0;
  // Of a run:
  Phase phase = Phase::kForward;
  bool inherited = false;  // it only carries a large value that was made elsewhere
};

// What a replay has measured of a result's relative error, with modules in the narrower type.
struct ErrorRanking {
  std::string result;                // where it was read
  double error = 0;                  // with them all
  std::vector<ModuleError> modules;  // with each alone, the largest first
  int64_t kept = 0;                  // so many of the first have to stay wide
  double error_after = 0;
};

struct PrecisionAdvice {
  DType target = DType::kUnknown;
  std::vector<Fit> fits;                   // the least headroom first
  std::vector<std::string> keep;           // what to leave in float32
  std::vector<std::string> keep_backward;  // of a run: the same for its gradients
  std::optional<ErrorRanking> ranking;
};

struct Trace;

// Adds which modules of a run would overflow or lose digits in `target`, and what that leaves out.
void add_precision_advice(Trace& trace, DType target, Report& report);

}  // namespace whynan
