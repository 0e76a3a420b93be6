#pragma once

#include <optional>

#include "whynan/formats/weights/weights.h"
#include "whynan/health/distribution.h"
#include "whynan/health/health.h"

// Ways to read a stored tensor. A value is an element, either part of a complex one, or a block's scale.
namespace whynan::scan {

// Adjacent values, in row-major order.
struct ValueRun {
  const std::byte* data = nullptr;
  DType dtype = DType::kUnknown;  // never complex
  int64_t count = 0;

  [[nodiscard]] TensorView view() const { return {data, dtype, {&count, 1}}; }
  [[nodiscard]] size_t bytes() const { return static_cast<size_t>(count * info(dtype).size); }
  [[nodiscard]] const std::byte* address(int64_t position) const {
    return data + position * info(dtype).size;
  }
  [[nodiscard]] double at(int64_t position) const { return load_element(dtype, address(position)); }
  [[nodiscard]] ValueRun part(int64_t first, int64_t most) const {
    return {address(first), dtype, std::min(most, count - first)};
  }
};

// A run lasts for the call. The reading stops once `use` returns false.
void read_runs(const weights::StoredTensor& tensor, const std::function<bool(const ValueRun&)>& use);

// The health of no values, to merge others into.
Health no_values();

// Of about `most` of the tensor's `values`.
Histogram sample_histogram(const weights::StoredTensor& tensor, int64_t values, int64_t most);

// The index of the element that holds a value, or of one in the block that a scale serves.
Shape index_of_value(const Shape& shape, int64_t position, int64_t values);

struct Located {
  Shape index;
  double value = 0;
};
// The first value that `wanted` accepts. Only runs whose check passes `may_hold` are searched.
Located find_first(const weights::StoredTensor& tensor, int64_t values,
                   const std::function<bool(const Health&)>& may_hold,
                   const std::function<bool(double)>& wanted);

}  // namespace whynan::scan
