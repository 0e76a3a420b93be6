#pragma once

#include "whynan/lineage/op_call.h"

// What stands in for running an op again in float64, where its operands are gone.
namespace whynan {

// The true result at `position`, for the few ops that have a formula and whose operands there are known.
std::optional<double> true_value_at(const OpCall& call, ShapeView shape, size_t position);

// About how large the output's overflowed infinities should have been; 0 if nothing tells.
double estimate_true_size(const OpCall& call, const Operand& output);

// About how large a quotient should have been, where the overflow in `divisor` made it 0.
double estimate_lost_quotient(const OpCall& call, const Source& divisor);

}  // namespace whynan
