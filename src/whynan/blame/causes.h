#pragma once

#include "whynan/blame/case.h"
#include "whynan/ops/op_rule.h"

namespace whynan {

// docs/causes.md lists every `name`.
struct Cause {
  std::string name;
  std::string explanation;
  std::string fix;
};

Cause cause_of(const Case& found);

// Puts the case's op, values and variable into an op rule's text. `overflow` says how a limit was passed.
Cause fill_in(const Explanation& explanation, const Case& found, std::string_view overflow = "");
// Where a library function ran the op, speaks of that function: its inner variables are out of reach.
void word_for_caller(const Case& found, Cause& cause);
// For a pole or a domain error inside a built-in derivative.
Cause cause_in_derivative(const Case& found);
// For a value from the forward pass that does harm only through a derivative; `birth` is why it was born.
Cause cause_through_derivative(const Case& found, Cause birth);

}  // namespace whynan
