#pragma once

#include <bit>
#include <protozero/pbf_reader.hpp>
#include <protozero/pbf_writer.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "whynan/base/error.h"

// Protobuf, as far as TensorFlow's messages need it. Internal.
namespace whynan::wire {

using Reader = protozero::pbf_reader;
using Writer = protozero::pbf_writer;
using Type = protozero::pbf_wire_type;

// Case labels for `read`. A field of another type than expected is an unknown field, as in protobuf.
constexpr uint32_t varint(uint32_t field) { return protozero::tag_and_type(field, Type::varint); }
constexpr uint32_t bytes(uint32_t field) { return protozero::tag_and_type(field, Type::length_delimited); }
constexpr uint32_t fixed32(uint32_t field) { return protozero::tag_and_type(field, Type::fixed32); }
constexpr uint32_t fixed64(uint32_t field) { return protozero::tag_and_type(field, Type::fixed64); }

inline std::string_view view(Reader& in) {
  const protozero::data_view data = in.get_view();
  return {data.data(), data.size()};
}

// Calls handle(label, reader) for each field, and skips the field if `handle` did not read it.
template <class Handle>
void read(std::string_view message, Handle&& handle) try {
  for (Reader in(message.data(), message.size()); in.next();) {
    const size_t before = in.length();
    handle(in.tag_and_type(), in);
    if (in.length() == before) in.skip();
  }
} catch (const protozero::exception&) {
  throw Error("malformed protobuf message");
}

// One field of a repeated integer, packed or not.
inline void read_integers(Reader& in, std::vector<int64_t>& values) {
  if (in.wire_type() == Type::varint) return values.push_back(in.get_int64());
  for (const int64_t value : in.get_packed_int64()) values.push_back(value);
}

// These leave out a zero or empty value, as proto3 does.
inline void put(Writer& out, uint32_t field, std::string_view text) {
  if (!text.empty()) out.add_bytes(field, text.data(), text.size());
}
inline void put_int(Writer& out, uint32_t field, int64_t value) {
  if (value != 0) out.add_int64(field, value);
}
inline void put_double(Writer& out, uint32_t field, double value) {
  if (std::bit_cast<uint64_t>(value) != 0) out.add_double(field, value);
}

// Written even if it is empty.
template <class Fill>
void put_message(Writer& out, uint32_t field, Fill&& fill) {
  std::string message;
  Writer inner(message);
  fill(inner);
  out.add_message(field, message);
}

// The start of a field whose `size` bytes the caller adds itself.
inline std::string field_header(uint32_t field, size_t size) {
  std::string header;
  protozero::add_varint_to_buffer(&header, bytes(field));
  protozero::add_varint_to_buffer(&header, size);
  return header;
}

}  // namespace whynan::wire
