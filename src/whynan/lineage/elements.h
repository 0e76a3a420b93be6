#pragma once

#include <optional>
#include <span>
#include <vector>

#include "whynan/lineage/origin.h"
#include "whynan/tensor/walk.h"

// Only tensors with a non-finite value are ever walked.
namespace whynan {

Shape index_of(size_t position, ShapeView shape);
double value_at(const TensorView& view, ShapeView shape, size_t position);
std::vector<ValueClass> classes_of(const TensorView& view, ShapeView shape);
std::optional<size_t> first_of(const TensorView& view, ValueClass kind);
std::vector<double> values_of(const TensorView& view, ShapeView shape);

}  // namespace whynan
