#pragma once

#include <cstdint>
#include <limits>

namespace whynan {

// How to spell a tensor's counts as a vector of floats, so that a GPU can do it with no help from the host.
struct VectorRecipe {
  static constexpr int kMaxSlots = 11;

  enum Slot : uint8_t {
    kConstant,
    kAnyNonFinite,  // 0 or 1
    kNanIfAny,      // the value itself, or else 0
    kPosInfIfAny,
    kNegInfIfAny,
    kNanCount,  // from here on, the summary is needed
    kPosInfCount,
    kNegInfCount,
    kNegativeCount,
    kZeroCount,
    kPositiveCount,
  };

  // With only a check, each of the first three is 0 or 1.
  struct Counts {
    int64_t nan = 0, pos_inf = 0, neg_inf = 0, negative = 0, zero = 0, positive = 0;
  };

  [[nodiscard]] constexpr Slot dearest() const {
    Slot most = kConstant;
    for (int index = 0; index < size; ++index) most = slots[index] > most ? slots[index] : most;
    return most;
  }

  [[nodiscard]] constexpr double value(int index, const Counts& counts) const {
    using Limits = std::numeric_limits<double>;
    // clang-format off
    switch (slots[index]) {
      case kAnyNonFinite:  return counts.nan + counts.pos_inf + counts.neg_inf > 0 ? 1 : 0;
      case kNanIfAny:      return counts.nan > 0 ? Limits::quiet_NaN() : 0;
      case kPosInfIfAny:   return counts.pos_inf > 0 ? Limits::infinity() : 0;
      case kNegInfIfAny:   return counts.neg_inf > 0 ? -Limits::infinity() : 0;
      case kNanCount:      return static_cast<double>(counts.nan);
      case kPosInfCount:   return static_cast<double>(counts.pos_inf);
      case kNegInfCount:   return static_cast<double>(counts.neg_inf);
      case kNegativeCount: return static_cast<double>(counts.negative);
      case kZeroCount:     return static_cast<double>(counts.zero);
      case kPositiveCount: return static_cast<double>(counts.positive);
      default:             return constants[index];
    }
    // clang-format on
  }

  double constants[kMaxSlots] = {};
  Slot slots[kMaxSlots] = {};
  uint8_t size = 0;
  bool is_float64 = false;  // or else float32
};

}  // namespace whynan
