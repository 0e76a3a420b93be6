#include "whynan/formats/tensorboard/summary.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "whynan/base/error.h"
#include "whynan/tensor/walk.h"

namespace whynan::summary {
namespace {

void expect_real(const TensorView& values) {
  const DTypeKind kind = info(values.dtype).kind;
  if (kind == DTypeKind::kComplex || kind == DTypeKind::kUnknown || values.device != Device::kCpu) {
    throw std::invalid_argument("a summary takes real numbers in CPU memory");
  }
}

}  // namespace

std::string scalar(const tf::Tensor& tags, const TensorView& values) {
  expect_real(values);
  if (tags.type != tf::kString || !tags.initialized) throw std::invalid_argument("tags must be strings");
  if (!std::equal(tags.shape.begin(), tags.shape.end(), values.shape.begin(), values.shape.end())) {
    throw std::invalid_argument(
        fmt::format("tags and values are not the same shape: [{}] != [{}]{}", fmt::join(tags.shape, ","),
                    fmt::join(values.shape, ","),
                    tags.strings.size() == 1 ? fmt::format(" (tag '{}')", tags.strings[0]) : ""));
  }
  std::string summary;
  walk(values, values.shape, [&](size_t position, int64_t offset) {
    tf::append_scalar(summary, tags.strings[position], static_cast<float>(load_at(values, offset)));
    return true;
  });
  return summary;
}

std::string histogram(std::string_view tag, const TensorView& values) {
  expect_real(values);
  const Histogram counted = histogram_of(values);
  if (counted.left_out == 0) return histogram(tag, counted);
  double first = 0;
  walk(values, values.shape,
       [&](size_t, int64_t offset) { return std::isfinite(first = load_at(values, offset)); });
  throw std::invalid_argument(fmt::format(
      "{} for: {}", std::isnan(first) ? "Nan in summary histogram" : "Infinity in Histogram", tag));
}

std::string histogram(std::string_view tag, const Histogram& counted) {
  const std::span<const double> limits = bucket_limits();
  tf::HistogramValue value{
      .min = counted.min, .max = counted.max, .sum = counted.sum, .sum_squares = counted.squares};
  int64_t next = 0;
  const auto add = [&](int64_t bucket, int64_t count) {
    value.bucket_limits.push_back(limits[bucket]);
    value.buckets.push_back(static_cast<double>(count));
    value.count += static_cast<double>(count);
    next = bucket + 1;
  };
  // A run of empty buckets shrinks to its last.
  for (size_t index = 0; index < std::min(counted.buckets.size(), counted.counts.size()); ++index) {
    const int64_t bucket = counted.buckets[index];
    if (bucket < next || bucket >= std::ssize(limits))
      throw std::invalid_argument("a histogram's buckets are out of order");
    if (bucket > next) add(bucket - 1, 0);
    add(bucket, counted.counts[index]);
  }
  if (next < std::ssize(limits)) add(std::ssize(limits) - 1, 0);
  std::string summary;
  tf::append_value(summary, {.tag = std::string(tag), .histogram = std::move(value)});
  return summary;
}

std::string merge(std::span<const std::string_view> summaries) try {
  std::unordered_set<std::string_view> tags(summaries.size());
  size_t size = 0;
  for (const std::string_view summary : summaries) {
    size += summary.size();
    for (const std::string_view tag : tf::tags_of(summary)) {
      if (tag.empty() || tags.insert(tag).second) continue;
      throw std::invalid_argument(fmt::format("Duplicate tag {} found in summary inputs", tag));
    }
  }
  // In protobuf, messages that are joined are merged.
  std::string merged;
  merged.reserve(size);
  for (const std::string_view summary : summaries) merged += summary;
  return merged;
} catch (const Error& error) {
  throw std::invalid_argument(fmt::format("Could not parse one of the summary inputs: {}", error.what()));
}

}  // namespace whynan::summary
