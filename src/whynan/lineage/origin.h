#pragma once

#include <array>
#include <cmath>
#include <limits>
#include <memory>

#include "whynan/trace/records.h"

namespace whynan {

enum ValueClass : uint8_t { kNan, kPosInf, kNegInf, kFinite };
inline constexpr std::array kBadClasses = {kNan, kPosInf, kNegInf};

inline ValueClass class_of(double value) {
  if (std::isnan(value)) return kNan;
  if (std::isinf(value)) return value > 0 ? kPosInf : kNegInf;
  return kFinite;
}

inline double value_of(ValueClass kind) {
  using Limits = std::numeric_limits<double>;
  return std::array{Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity(), 0.0}[kind];
}

inline bool holds(const Health& health, ValueClass kind) {
  return kind == kNan ? health.has_nan : kind == kPosInf ? health.has_pos_inf : health.has_neg_inf;
}

inline int64_t count_of(const Health& health, ValueClass kind) {
  return kind == kNan ? health.nan : kind == kPosInf ? health.pos_inf : health.neg_inf;
}

// Where and when an op runs.
struct Moment {
  uint32_t site = 0;
  uint64_t sequence = 0;
  int64_t step = 0;
  Phase phase = Phase::kForward;
};

inline uint32_t bit_of(SinkKind kind) { return 1U << static_cast<uint32_t>(kind); }

// A birth while any of its values is alive.
struct LiveBirth {
  Birth record;
  bool outside = false;      // computed before it entered the runtime, as in NumPy
  bool loaded = false;       // from a weight file
  bool exponential = false;  // by exp or its like, whose reciprocal is meant to vanish
  bool quantity = false;     // by an op that no mask is made with
  bool silenced = false;
  bool routine = false;  // its site gave birth in an earlier step too
  bool tested = false;
  bool entered_layers = false;   // in the forward pass
  uint32_t reported_sinks = 0;   // a bit for each SinkKind
  uint32_t expected_sinks = 0;   // the same, for those where it belongs
  size_t failed_conditions = 0;  // by single numbers that it has spread to
  double scaled_size = 0;        // for a norm that overflowed, the largest of the values in it
};

// A birth, and the way that a value took from there. Shared by all elements that took the same way.
struct Origin {
  std::shared_ptr<LiveBirth> birth;
  std::vector<Hop> path;
  ValueClass value_class = kNan;
  Phase phase = Phase::kForward;
  bool through_derivative = false;
  bool spread = false;
  // Where elements cannot be read: another birth that gave values of this class to the same tensor.
  std::shared_ptr<const Origin> alternative;
  std::vector<uint32_t> other_masks;  // for a mask: the sites of those that were added to it

  [[nodiscard]] BirthKind kind() const { return birth->record.kind; }
  [[nodiscard]] bool is_deliberate_infinity() const {
    return kind() == BirthKind::kLiteral && value_class != kNan;
  }
  [[nodiscard]] bool is_overflowed_infinity() const {
    return kind() == BirthKind::kOverflow && value_class != kNan;
  }
  // A placeholder, such as NaN for "missing", that no op has computed or mixed into other elements.
  [[nodiscard]] bool is_marker() const;
};

using OriginPtr = std::shared_ptr<const Origin>;

OriginPtr first_origin(LiveBirth birth, Phase phase);

// The origin of a value that an op made from one of origin `from`. `operands` are what it was made of, if
// known.
OriginPtr pass_through(const OriginPtr& from, const Moment& moment, ValueClass result, bool mixes,
                       std::vector<double> operands = {});

// One origin for values of one class that cannot be told apart, with the other as its alternative. A computed
// value comes before a placed one, a new birth before a routine one, and otherwise `first` before `second`.
OriginPtr either(const OriginPtr& first, const OriginPtr& second);

// After an op has dropped some such values, and left this share of the tensor's elements: of an origin
// and an alternative that are as likely, the one that was born with about that share.
OriginPtr survivor(const OriginPtr& origin, double share);

// Completes `sink` with all that the origin knows.
Sink sink_for(const Origin& origin, const Moment& now, Sink sink);

// Which of two values that meet takes the blame: NaN before infinity, computed before deliberate, then the
// older.
bool blamed_before(const Origin& a, const Origin& b);

}  // namespace whynan
