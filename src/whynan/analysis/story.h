#pragma once

#include "whynan/analysis/causes.h"

namespace whynan {

Stop stop_at(const Stack& stack, std::string text);

// The finding for a case. `worst` is the gravest sink that the same birth reached.
Finding tell(const Case& found, const Sink& worst, Severity severity);

// How grave a kind of sink is, for choosing `worst`.
int gravity(SinkKind kind);

}  // namespace whynan
