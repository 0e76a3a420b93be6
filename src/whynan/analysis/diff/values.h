#pragma once

#include "whynan/trace/records.h"

// What two summaries say of each other.
namespace whynan::diff {

struct Distance {
  enum Kind : uint8_t {
    kUnknown,    // nothing was recorded that both sides have
    kIdentical,  // by their hashes
    kAlike,      // all that was recorded is equal, and there is no hash
    kReordered,  // the statistics are equal, and the hashes are not
    kApart,      // by `absolute`
    kShape,
    kNonFinite,  // a NaN or an infinity on one side alone
  };
  Kind kind = kUnknown;
  double absolute = 0;   // the largest difference between two statistics
  double relative = 0;   // the same, over the size of the values
  double magnitude = 0;  // of the values, masks apart; 0 if it is not known
  bool is_masked = false;
  bool has_hashes = false;

  [[nodiscard]] bool is_equal() const { return kind <= kAlike; }
};

// `coarsest` is the narrowest type that the values have been in.
Distance distance(const Output& a, const Output& b, DType coarsest);
// The same output, with no statistic of its finite values but the largest magnitude.
Output only_largest(Output output);

// The relative error that one op may make in this type.
double rounding_of(DType dtype);
DType coarser(DType a, DType b);

// "float32[4, 8], largest 2.5"
std::string describe(const Output& output);

}  // namespace whynan::diff
