#pragma once

#include <cstddef>
#include <cstdint>

// The numbers on which a verdict or a blamed line can turn, each with its reason. None is a length of time,
// so a verdict does not depend on the machine's load. Limits on memory and on input stand with the code they
// bound.
namespace whynan::threshold {

// A loss scale has collapsed once it is below 1, after at least this fall. A healthy one moves by 2 or 4.
inline constexpr double kScaleCollapse = 256;
// No scale cures an overflow in the forward pass, so this many steps of it in a row are a fault.
inline constexpr size_t kForwardOverflowSteps = 4;
// Skipping this many batches with no update between them is no longer training.
inline constexpr size_t kStalledBatches = 10;
// With no updates to count, a program has gone on if it ran this many more ops. Logging a failure takes
// fewer.
inline constexpr uint64_t kOpsToGoOn = 100;
// How many ops may lie between a test for NaN and the exception that it raises: enough to build the message.
inline constexpr uint64_t kOpsFromTestToCrash = 16;

// A bound above this share of the type's limit stands in for a value that did not fit. A lower one is meant.
inline constexpr double kSaturatingBound = 0.5;
// Padding and gaps in data can fill most of a tensor. Past this share, next to nothing of the data is left.
inline constexpr double kErasedShare = 0.9;
// A sum of squares overflows from values this many times below the root of the limit, if it has 256 terms.
inline constexpr double kMarginBelowRoot = 16;
// In a type whose limit is below this, such as float16, ordinary activations can overflow.
inline constexpr double kNarrowLimit = 1e6;

// Growth may slow down on the way. A forecast stands for this many times the steps that it gave.
inline constexpr double kForecastLateness = 4;

}  // namespace whynan::threshold
