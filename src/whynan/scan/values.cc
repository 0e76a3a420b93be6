#include "whynan/scan/values.h"

#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "whynan/health/scan.h"
#include "whynan/tensor/walk.h"

namespace whynan::scan {
namespace {

constexpr size_t kGatheredBytes = size_t{1} << 20;
constexpr int64_t kSearchedValues = 16384;

// Thrown through a reader, which has no other way to be stopped.
struct Enough {};

}  // namespace

void read_runs(const weights::StoredTensor& tensor, const std::function<bool(const ValueRun&)>& use) {
  std::vector<std::byte> gathered;
  const auto on_piece = [&](const TensorView& piece, int64_t) {
    const DTypeInfo& type = info(piece.dtype);
    const auto size = static_cast<size_t>(type.size);
    const auto hand_over = [&](const std::byte* data, size_t bytes) {
      if (bytes > 0 && !use({data, type.part, static_cast<int64_t>(bytes) / info(type.part).size}))
        throw Enough();
    };
    const auto* origin = static_cast<const std::byte*>(piece.data);
    const size_t bytes = static_cast<size_t>(element_count(piece.shape)) * size;
    if (is_dense(piece)) return hand_over(origin, bytes);
    gathered.resize(std::min(bytes, kGatheredBytes));
    size_t filled = 0;
    walk(piece, piece.shape, [&](size_t, int64_t offset) {
      std::memcpy(&gathered[filled], origin + offset, size);
      filled += size;
      if (filled == gathered.size()) hand_over(gathered.data(), std::exchange(filled, 0));
      return true;
    });
    hand_over(gathered.data(), filled);
  };
  try {
    tensor.read(on_piece);
  } catch (const Enough&) {
  }
}

Health no_values() {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  return {.known = Health::kAll, .min = kInfinity, .max = -kInfinity, .mean = std::nan("")};
}

Histogram sample_histogram(const weights::StoredTensor& tensor, int64_t values, int64_t most) {
  const double share = static_cast<double>(most) / static_cast<double>(std::max<int64_t>(values, 1));
  std::optional<Histogram> all;
  tensor.read([&](const TensorView& piece, int64_t) {
    const auto wanted = static_cast<int64_t>(share * static_cast<double>(element_count(piece.shape)));
    Histogram part = share >= 1 ? histogram_of(piece) : sampled_histogram_of(piece, wanted);
    all = all ? merge(*all, part) : std::move(part);
  });
  return all.value_or(Histogram());
}

Shape index_of_value(const Shape& shape, int64_t position, int64_t values) {
  const int64_t elements = element_count(shape);
  if (elements == 0 || values == 0) return Shape(shape.size());
  int64_t element = values > elements ? position / (values / elements) : position * (elements / values);
  Shape index(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; element /= shape[axis]) index[axis] = element % shape[axis];
  return index;
}

Located find_first(const weights::StoredTensor& tensor, int64_t values,
                   const std::function<bool(const Health&)>& may_hold,
                   const std::function<bool(double)>& wanted) {
  Located found;
  int64_t before = 0;
  read_runs(tensor, [&](const ValueRun& run) {
    for (int64_t first = 0; first < run.count; first += kSearchedValues) {
      const ValueRun part = run.part(first, kSearchedValues);
      if (!may_hold(check(part.view()))) continue;
      for (int64_t i = 0; i < part.count; ++i) {
        if (!wanted(part.at(i))) continue;
        found = {index_of_value(tensor.shape, before + first + i, values), part.at(i)};
        // A block may have several scales, and each spoils all of it.
        if (tensor.is_quantised) found.index.back() -= found.index.back() % tensor.block_elements;
        return false;
      }
    }
    before += run.count;
    return true;
  });
  return found;
}

}  // namespace whynan::scan
