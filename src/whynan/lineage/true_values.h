#pragma once

#include <functional>

#include "whynan/lineage/op_call.h"

// Running an op again in float64: to learn what an overflow should have been, and which input reaches which
// output.
namespace whynan {

// What stands in for a non-finite input element.
using StandIn = std::function<double(const Operand& input, int64_t offset, const Origin& origin)>;

// One output in row-major order; empty if the op cannot be run again or is too large for that.
std::vector<double> rerun_with(const OpCall& call, size_t output, const StandIn& stand_in);

// The same with each overflowed infinity at its true value, or where that is unknown at the type's limit.
std::vector<double> true_output(const OpCall& call, size_t output);

// By byte offset in the storage, the true values of an output's overflowed infinities.
std::unordered_map<int64_t, double> true_values_of(const OpCall& call, size_t output, const Labels& labels);

}  // namespace whynan
