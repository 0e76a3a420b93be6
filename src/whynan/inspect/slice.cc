#include "whynan/inspect/slice.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <optional>

#include "whynan/base/error.h"
#include "whynan/base/words.h"

namespace whynan::inspect {
namespace {

constexpr std::string_view kEllipsis = "...";

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (size_t start = 0; start <= text.size();) {
    const size_t end = std::min(text.find(separator, start), text.size());
    parts.push_back(trimmed(text.substr(start, end - start)));
    start = end + 1;
  }
  return parts;
}

int64_t integer(std::string_view text) {
  int64_t value = 0;
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || stop != text.data() + text.size())
    throw Error(fmt::format("bad slice: \"{}\" is not an integer", text));
  return value;
}

// One term for each axis.
std::vector<std::string_view> terms_of(std::string_view text, size_t rank) {
  std::vector<std::string_view> terms = split(text, ',');
  if (terms.back().empty()) terms.pop_back();
  const auto ellipsis = std::find(terms.begin(), terms.end(), kEllipsis);
  const auto gap = ellipsis != terms.end() ? terms.erase(ellipsis) : ellipsis;
  if (terms.size() > rank)
    throw Error(fmt::format("bad slice: too many indices for a tensor of rank {}", rank));
  terms.insert(gap, rank - terms.size(), ":");
  return terms;
}

// Returns how many elements the term takes.
int64_t read_term(std::string_view term, int64_t extent, Slice::Axis& axis) {
  const std::vector<std::string_view> parts = split(term, ':');
  if (parts.size() > 3) throw Error(fmt::format("bad slice: \"{}\" has more than two colons", term));
  if (parts.size() == 1) {
    const int64_t index = integer(term);
    if (index < -extent || index >= extent)
      throw Error(fmt::format("bad slice: index {} is outside an axis of size {}", index, extent));
    axis = {.start = index < 0 ? index + extent : index, .is_kept = false};
    return 1;
  }
  if (parts.size() == 3 && !parts[2].empty())
    axis.step = std::clamp(integer(parts[2]), -extent - 1, extent + 1);
  if (axis.step == 0) throw Error("bad slice: a step cannot be 0");
  const bool rises = axis.step > 0;
  const int64_t lowest = rises ? 0 : -1;
  const int64_t highest = lowest + extent;
  const auto bound = [&](std::string_view part, int64_t otherwise) {
    if (part.empty()) return otherwise;
    const int64_t value = integer(part);
    return std::clamp(value < 0 ? value + extent : value, lowest, highest);
  };
  axis.start = bound(parts[0], rises ? lowest : highest);
  const int64_t span = (bound(parts[1], rises ? highest : lowest) - axis.start) * (rises ? 1 : -1);
  return span > 0 ? (span - 1) / std::abs(axis.step) + 1 : 0;
}

}  // namespace

Shape Slice::index_in_whole(const Shape& index) const {
  Shape whole;
  auto next = index.begin();
  for (const Axis& axis : axes) whole.push_back(axis.start + (axis.is_kept ? *next++ * axis.step : 0));
  return whole;
}

Slice slice_of(const tf::Tensor& tensor, std::string_view text) {
  const bool has_strings = tensor.type == tf::kString;
  const TensorView whole = tensor.view();
  const size_t rank = tensor.shape.size();
  Shape strides = tensor.strides;
  if (strides.empty()) {
    strides.assign(rank, has_strings ? int64_t{sizeof(std::string)} : info(whole.dtype).size);
    for (size_t axis = rank; axis-- > 1;) strides[axis - 1] = strides[axis] * tensor.shape[axis];
  }
  Slice slice{static_cast<const char*>(has_strings ? tensor.strings.data() : whole.data), whole.dtype};
  int64_t offset = 0;
  for (const std::string_view term : terms_of(text, rank)) {
    const size_t at = slice.axes.size();
    Slice::Axis& axis = slice.axes.emplace_back();
    const int64_t count = read_term(term, tensor.shape[at], axis);
    offset += axis.start * strides[at];
    if (!axis.is_kept) continue;
    slice.shape.push_back(count);
    slice.strides.push_back(axis.step * strides[at]);
  }
  if (element_count(slice.shape) > 0) slice.data += offset;
  return slice;
}

}  // namespace whynan::inspect
