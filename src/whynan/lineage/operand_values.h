#pragma once

#include "whynan/lineage/op_call.h"

// What can be told of an operand's values: from the elements, or else from its summary.
namespace whynan {

// Of an operand that cannot be read, these may know less than their names promise, or nothing.
Health check_of(const Operand& operand);
Health summary_of(const Operand& operand);

std::optional<size_t> first_of(const Operand& operand, ValueClass kind);
// That element, since the sign of a NaN says where it may have come from.
double first_value_of(const Operand& operand, ValueClass kind, size_t position);

// What an elementwise op made the element at `position` of its output from.
std::optional<double> input_at(const OpCall& call, size_t input, ShapeView shape, size_t position);

}  // namespace whynan
