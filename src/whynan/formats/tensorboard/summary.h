#pragma once

#include <span>

#include "whynan/formats/tensorflow/event.h"
#include "whynan/health/distribution.h"

// TensorFlow's summary ops. Each returns a serialized Summary, and throws std::invalid_argument where
// TensorFlow's op fails.
namespace whynan::summary {

// `tags` is a tensor of strings, of the same shape as `values`.
std::string scalar(const tf::Tensor& tags, const TensorView& values);
std::string histogram(std::string_view tag, const TensorView& values);
std::string histogram(std::string_view tag, const Histogram& counted);
std::string merge(std::span<const std::string_view> summaries);

}  // namespace whynan::summary
