#include "whynan/health/difference.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "whynan/health/cpu/kernels.h"
#include "whynan/tensor/layout.h"

namespace whynan {
namespace {

// Writes the values [begin, end) to `out`.
void widen_values(const Layout& layout, int64_t begin, int64_t end, double* out) {
  struct Cursor {
    DType dtype;
    double* out;
  } cursor{layout.dtype(), out};
  const auto visit = [](void* context, const std::byte* values, int64_t count) {
    Cursor& at = *static_cast<Cursor*>(context);
    const cpu::TypeKernels& kernels = cpu::active_kernels().of(at.dtype);
    if (kernels.widen != nullptr) {
      kernels.widen(values, count, at.out);
    } else {
      for (int64_t i = 0; i < count; ++i) at.out[i] = load_element(at.dtype, values + i * kernels.value_size);
    }
    at.out += count;
  };
  layout.visit(begin, end, visit, &cursor);
}

}  // namespace

Difference difference(const TensorView& tensor, const TensorView& reference) {
  const Layout values(tensor);
  const Layout references(reference);
  if (values.count() != references.count()) throw std::invalid_argument("the tensors differ in shape");
  constexpr int64_t kPairs = 512;
  std::array<double, kPairs> some_values;
  std::array<double, kPairs> some_references;
  cpu::PairSums sums{};
  for (int64_t begin = 0; begin < values.count(); begin += kPairs) {
    const int64_t end = std::min(begin + kPairs, values.count());
    widen_values(values, begin, end, some_values.data());
    widen_values(references, begin, end, some_references.data());
    const cpu::PairSums more =
        cpu::active_kernels().compare(some_values.data(), some_references.data(), end - begin);
    sums = {sums.count + more.count,
            sums.unequal + more.unequal,
            sums.squared_error + more.squared_error,
            sums.squares + more.squares,
            sums.reference_sum + more.reference_sum,
            sums.reference_squares + more.reference_squares,
            std::max(sums.largest_reference, more.largest_reference)};
  }
  if (sums.count == 0) return {};
  const auto count = static_cast<double>(sums.count);
  const double mean = sums.reference_sum / count;
  return {.count = sums.count,
          .unequal = sums.unequal,
          .error = std::sqrt(sums.squared_error / count),
          .size = std::sqrt(sums.squares / count),
          .reference_size = std::sqrt(sums.reference_squares / count),
          .reference_mean = mean,
          .reference_spread = std::sqrt(std::max(sums.reference_squares / count - mean * mean, 0.0)),
          .largest_reference = sums.largest_reference};
}

}  // namespace whynan
