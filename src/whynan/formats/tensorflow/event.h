#pragma once

#include <optional>

#include "whynan/formats/tensorflow/tensor.h"

// TensorFlow's Event and Summary messages. Decoding throws Error, and a tensor may borrow from the input.
namespace whynan::tf {

struct HistogramValue {
  double min = 0, max = 0, count = 0, sum = 0, sum_squares = 0;
  std::vector<double> bucket_limits;
  std::vector<double> buckets;
};

struct SummaryValue {
  std::string tag;
  std::string node_name;
  std::string plugin_name;
  std::string plugin_content;
  // At most one is set; images and audio have none.
  std::optional<float> simple_value;
  std::optional<HistogramValue> histogram;
  std::optional<Tensor> tensor;
};

struct Event {
  double wall_time = 0;
  int64_t step = 0;
  // At most one is set.
  std::string file_version;
  std::string graph_def;
  std::string log_message;
  std::string_view summary;  // serialized, and borrowed
};

std::string encode(const Event& event);
Event decode_event(std::string_view proto);

// These add one value to a serialized Summary, which may be empty.
void append_value(std::string& summary, const SummaryValue& value);
void append_scalar(std::string& summary, std::string_view tag, float value);

std::vector<std::string_view> tags_of(std::string_view summary);
std::vector<SummaryValue> decode_summary(std::string_view proto);

// An Event whose summary is `value`, up to the content of its tensor.
EncodedTensor encode_tensor_event(double wall_time, const SummaryValue& value, const Tensor& tensor,
                                  std::string& scratch);

double seconds_since_1970();
std::string host_name();

}  // namespace whynan::tf
