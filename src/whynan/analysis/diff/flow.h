#pragma once

#include <map>

#include "whynan/analysis/diff/align.h"
#include "whynan/analysis/diff/diff.h"
#include "whynan/analysis/diff/values.h"

// Follows values through two aligned processes, to the ops whose inputs agree and whose outputs do not.
namespace whynan::diff {

// Something upstream of a value that may explain a difference in it.
struct Lead {
  enum Kind : uint8_t {
    // Nothing shows that these agree.
    kOutside,   // filled outside the runtime, or loaded
    kIntegers,  // not measured below the level `full`
    kDraw,      // a random mask
    kReceived,  // from other ranks
    // These are known not to be the same.
    kDecision,   // a choice made from rounded values
    kReordered,  // equal statistics, and other content
    kEdited,     // an op whose line changed
    kAlone,      // an op of one run only
  };
  Kind kind = kOutside;
  RanOp op;  // with no spot for a value that was never seen written
  size_t side = 0;
  bool reads_shared = false;  // it took a value that both runs have

  [[nodiscard]] bool is_change() const { return kind >= kDecision; }
};
using LeadPtr = std::shared_ptr<const Lead>;

// Where a difference showed first.
struct Parting {
  std::array<RanOp, 2> ops;
  std::array<Output, 2> values;
  Distance distance;
  double tolerance = 0;
  std::array<LeadPtr, 2> leads;
  bool is_input = false;    // the values are an input of the ops
  bool is_direct = false;   // a lead is an input itself, and not further up
  bool is_rewired = false;  // the ops read tensors that are not each other's counterparts
  // A random draw matters only if it is used: initial weights are often replaced by a checkpoint's.
  bool is_dormant = false;
  bool was_read = false;
  bool was_overwritten = false;
};

// All the pairs of one site.
struct SiteTally {
  int64_t position = 0;
  Output worst;  // B's
  std::optional<int64_t> step;
  Distance distance;
  bool parts = false;    // a difference began here
  bool follows = false;  // it differed after its inputs did
  double drift = 0;      // the largest relative difference that was put down to rounding
};

struct Comparison {
  std::vector<std::shared_ptr<Parting>> partings;  // each site's first
  std::map<const Spot*, SiteTally> sites;
  std::shared_ptr<Parting> first_inexact;  // within the tolerance
  // Each is null unless the two runs end far apart in it.
  std::shared_ptr<Parting> last_loss;
  std::shared_ptr<Parting> last_result;  // the last forward op that gives floats
  int64_t pairs = 0;
  int64_t compared = 0;  // pairs with values on both sides
  int64_t hashed = 0;
  int64_t blurred = 0;  // pairs in which rounding could have hidden any difference
  DType coarsest = DType::kUnknown;
  std::array<int64_t, 2> alone{};  // casts and the like apart
  std::array<int64_t, 2> trailing{};
  std::array<std::optional<RanOp>, 2> first_alone;
  std::array<std::optional<RanOp>, 2> first_trailing;
};

struct FlowOptions {
  DiffTolerance tolerance;
  bool skips_first_step = false;
  bool skips_gradients = false;  // their loss scales differ
};

Comparison compare_processes(Side& a, Side& b, const FlowOptions& options);

}  // namespace whynan::diff
