#pragma once

#include <optional>

#include "whynan/formats/tfdbg/v2_records.h"
#include "whynan/health/health.h"
#include "whynan/health/vector_recipe.h"
#include "whynan/tensor/walk.h"

// tfdbg's positional vectors, to and from Health. Internal.
namespace whynan::tfdbg {

// DebugNumericSummary's. The variance comes apart, since bounds change the counts that Health derives it
// from.
tf::Tensor v1_summary_vector(const tf::Tensor& input, const Health& health, double variance);
// DebugNumericSummaryV2's. Both throw std::invalid_argument for a mode that has none.
VectorRecipe v2_recipe(Mode mode, int64_t tensor_id, tf::DataType type, ShapeView shape, int64_t count,
                       DType output_dtype);
tf::Tensor v2_summary_vector(Mode mode, int64_t tensor_id, tf::DataType type, ShapeView shape,
                             const Health& health, DType output_dtype = DType::kFloat64);

// What a vector says of its tensor.
struct Reading {
  DType dtype = DType::kUnknown;
  std::optional<Shape> shape;
  Health health;
  bool flagged = false;  // some value is NaN or infinite, and the vector does not say which
};

// DebugNumericSummary counts a finite value beyond its bounds as infinite.
struct Bounds {
  float lower, upper;
};
// Whether one lay below them, and whether one above. With no `bounds`, that shows only where no value of a
// sign is left.
std::pair<bool, bool> passed_bounds(const Health& health, const Bounds* bounds);

// These throw Error for a vector of the wrong length.
Reading read_v1_summary(const tf::Tensor& vector);
Reading read_nan_count(const tf::Tensor& vector);
// In place, since making a Reading for each of millions of records would take a third of the time.
void read_v2_summary(Mode mode, const tf::Tensor& vector, Reading& reading);

}  // namespace whynan::tfdbg
