#include "whynan/formats/tensorflow/event.h"

#include <sys/utsname.h>

#include <array>
#include <chrono>

#include "whynan/formats/tensorflow/padding.h"
#include "whynan/formats/tensorflow/wire.h"

namespace whynan::tf {
namespace {

using wire::bytes;
using wire::fixed64;
using wire::Reader;
using wire::Writer;

void encode_histogram(Writer& out, const HistogramValue& histogram) {
  uint32_t field = 0;
  for (const double value :
       {histogram.min, histogram.max, histogram.count, histogram.sum, histogram.sum_squares}) {
    wire::put_double(out, ++field, value);
  }
  out.add_packed_double(6, histogram.bucket_limits.begin(), histogram.bucket_limits.end());
  out.add_packed_double(7, histogram.buckets.begin(), histogram.buckets.end());
}

HistogramValue decode_histogram(std::string_view proto) {
  HistogramValue histogram;
  const std::array fields = {&histogram.min, &histogram.max, &histogram.count, &histogram.sum,
                             &histogram.sum_squares};
  wire::read(proto, [&](uint32_t label, Reader& in) {
    const uint32_t field = in.tag();
    if (field > 7) return;
    std::vector<double>& list = field == 6 ? histogram.bucket_limits : histogram.buckets;
    if (label == fixed64(field)) (field <= 5 ? *fields[field - 1] : list.emplace_back()) = in.get_double();
    if (label != bytes(field) || field <= 5) return;
    for (const double value : in.get_packed_double()) list.push_back(value);
  });
  return histogram;
}

void decode_metadata(std::string_view proto, SummaryValue& value) {
  wire::read(proto, [&](uint32_t label, Reader& metadata) {
    if (label != bytes(1)) return;
    wire::read(wire::view(metadata), [&](uint32_t inner, Reader& in) {
      if (inner == bytes(1)) value.plugin_name = wire::view(in);
      if (inner == bytes(2)) value.plugin_content = wire::view(in);
    });
  });
}

SummaryValue decode_value(std::string_view proto) {
  SummaryValue value;
  wire::read(proto, [&](uint32_t label, Reader& in) {
    if (label == bytes(1)) value.tag = wire::view(in);
    if (label == wire::fixed32(2)) value.simple_value = in.get_float();
    if (label == bytes(5)) value.histogram = decode_histogram(wire::view(in));
    if (label == bytes(7)) value.node_name = wire::view(in);
    if (label == bytes(8)) decode(wire::view(in), value.tensor.emplace());
    if (label == bytes(9)) decode_metadata(wire::view(in), value);
  });
  return value;
}

std::string all_but_tensor(const SummaryValue& value) {
  std::string proto;
  Writer out(proto);
  wire::put(out, 1, value.tag);
  if (value.simple_value) out.add_float(2, *value.simple_value);
  if (value.histogram)
    wire::put_message(out, 5, [&](Writer& inner) { encode_histogram(inner, *value.histogram); });
  wire::put(out, 7, value.node_name);
  if (value.plugin_name.empty()) return proto;
  wire::put_message(out, 9, [&](Writer& metadata) {
    wire::put_message(metadata, 1, [&](Writer& plugin) {
      wire::put(plugin, 1, value.plugin_name);
      wire::put(plugin, 2, value.plugin_content);
    });
  });
  return proto;
}

}  // namespace

std::string encode(const Event& event) {
  std::string proto;
  Writer out(proto);
  wire::put_double(out, 1, event.wall_time);
  wire::put_int(out, 2, event.step);
  wire::put(out, 3, event.file_version);
  wire::put(out, 4, event.graph_def);
  wire::put(out, 5, event.summary);
  if (!event.log_message.empty())
    wire::put_message(out, 6, [&](Writer& log) { wire::put(log, 2, event.log_message); });
  return proto;
}

Event decode_event(std::string_view proto) {
  Event event;
  wire::read(proto, [&](uint32_t label, Reader& in) {
    if (label == fixed64(1)) event.wall_time = in.get_double();
    if (label == wire::varint(2)) event.step = in.get_int64();
    if (label == bytes(3)) event.file_version = wire::view(in);
    if (label == bytes(4)) event.graph_def = wire::view(in);
    if (label == bytes(5)) event.summary = wire::view(in);
    if (label != bytes(6)) return;
    wire::read(wire::view(in), [&](uint32_t inner, Reader& log) {
      if (inner == bytes(2)) event.log_message = wire::view(log);
    });
  });
  return event;
}

void append_value(std::string& summary, const SummaryValue& value) {
  std::string scratch;
  EncodedTensor message;
  if (value.tensor) {
    message = encode(*value.tensor, scratch);
    message.nest(all_but_tensor(value), 8);
  } else {
    message.head = all_but_tensor(value);
  }
  Writer(summary).add_bytes_vectored(1, message.head, message.content);
}

void append_scalar(std::string& summary, std::string_view tag, float value) {
  Writer outer(summary);
  Writer out(outer, 1);
  wire::put(out, 1, tag);
  out.add_float(2, value);
}

std::vector<std::string_view> tags_of(std::string_view summary) {
  std::vector<std::string_view> tags;
  wire::read(summary, [&](uint32_t outer, Reader& values) {
    if (outer != bytes(1)) return;
    std::string_view& tag = tags.emplace_back();
    wire::read(wire::view(values), [&](uint32_t label, Reader& in) {
      if (label == bytes(1)) tag = wire::view(in);
      const bool is_message =
          label >= bytes(4) && label <= bytes(9) && label != bytes(7) && label == bytes(in.tag());
      if (is_message) wire::read(wire::view(in), [](uint32_t, Reader&) {});
    });
  });
  return tags;
}

std::vector<SummaryValue> decode_summary(std::string_view proto) {
  std::vector<SummaryValue> values;
  SharedPadding padding(proto);
  wire::read(proto, [&](uint32_t label, Reader& in) {
    if (label != bytes(1)) return;
    const SummaryValue& value = values.emplace_back(decode_value(wire::view(in)));
    if (value.tensor) padding.count(*value.tensor);
  });
  return values;
}

EncodedTensor encode_tensor_event(double wall_time, const SummaryValue& value, const Tensor& tensor,
                                  std::string& scratch) {
  EncodedTensor message = encode(tensor, scratch);
  message.nest(all_but_tensor(value), 8);
  message.nest("", 1);
  message.nest(encode(Event{wall_time}), 5);
  return message;
}

double seconds_since_1970() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::string host_name() {
  utsname system{};
  uname(&system);
  return system.nodename;
}

}  // namespace whynan::tf
