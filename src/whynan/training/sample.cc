#include "whynan/training/sample.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <string_view>

namespace whynan::training {

Picks picks_of(int64_t elements, int64_t parameters) {
  constexpr int64_t kInAll = 1 << 16;
  constexpr int64_t kFewest = 32;
  constexpr int64_t kMost = 4096;
  const int64_t wanted = std::clamp(kInAll / std::max<int64_t>(parameters, 1), kFewest, kMost);
  if (elements <= wanted) return {elements, 1};
  int64_t stride = (elements + wanted - 1) / wanted;
  // With a factor in common with the length of a row, it would meet only some of the columns.
  while (std::gcd(stride, elements) != 1) ++stride;
  return {(elements + stride - 1) / stride, stride};
}

double Sample::norm(std::span<const double> values) const { return distance(values, {}); }

double Sample::distance(std::span<const double> values, std::span<const double> others) const {
  double squares = 0;
  for_each([&](const Parameter& parameter, size_t first) {
    double sum = 0;
    for (size_t index = first; index < first + parameter.picked; ++index) {
      const double difference = values[index] - (others.empty() ? 0 : others[index]);
      sum += difference * difference;
    }
    squares += sum * parameter.weight();
  });
  return std::sqrt(squares);
}

bool is_zero(std::span<const double> values) {
  return std::ranges::all_of(values, [](double value) { return value == 0; });
}

uint32_t hash_of(std::span<const double> values) {
  if (is_zero(values)) return 0;
  const std::string_view bytes(reinterpret_cast<const char*>(values.data()), values.size_bytes());
  return static_cast<uint32_t>(std::hash<std::string_view>()(bytes)) | 1U;
}

}  // namespace whynan::training
