#pragma once

#include "whynan/health/health.h"

// What a mask looks like. A program hides an entry from a softmax or a maximum by writing -inf there, or a
// large negative number that stands in for it.
//
// These tests go by the values alone. A caller adds what it knows of where they came from.
namespace whynan {

// The largest number of a floating-point type, as in finfo.min, or half of it, which leaves room to add two.
bool is_type_limit(double magnitude);
// What a program writes for infinity: such a limit, or a large power of ten, as in -1e4 or -1e9.
bool is_mask_constant(double magnitude);
// Whether `magnitude` is what is left of that mask after rounding, or with scores added to it.
bool is_near_mask(double magnitude, double mask);
// Whether the value of the largest magnitude may be negative, as a mask is. True if the range is unknown.
bool may_peak_below_zero(const Health& health, double largest);
// Whether that value is a mask: a constant, or larger than any that a sound run computes.
bool holds_finite_mask(const Health& health, double largest);

// Nothing but zeros and infinities, of either sign.
bool is_zero_or_infinite(const Health& health);
// Finite values, with -inf among them and nothing else: scores under a mask.
bool is_partly_masked(const Health& health);
// Both zeros and -inf, and nothing else: a mask that is yet to be added.
bool is_additive_mask(const Health& health);
// Too many -inf for a stray value.
bool has_mask_pattern(const Health& health);

}  // namespace whynan
