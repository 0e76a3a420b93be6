#pragma once

#include <optional>

#include "whynan/base/pieces.h"
#include "whynan/formats/tensorflow/wire.h"

// Reading a protobuf message's fields in place, and writing it again with some of them changed.
namespace whynan::wire {

struct Field {
  uint32_t label;
  std::string_view whole;    // with its tag
  std::string_view payload;  // of a length-delimited one
  int64_t number = 0;        // of a varint
};

template <class Visit>
void for_each_field(std::string_view message, Visit&& visit) {
  const char* start = message.data();
  read(message, [&](uint32_t label, Reader& in) {
    Field field{label};
    if (in.wire_type() == Type::length_delimited) {
      field.payload = view(in);
    } else if (in.wire_type() == Type::varint) {
      field.number = in.get_int64();
    } else {
      in.skip();
    }
    const char* end = message.data() + (message.size() - in.length());
    field.whole = {start, end};
    start = end;
    visit(field);
  });
}

// Calls visit(payload) for each length-delimited field with this number.
template <class Visit>
void for_each(std::string_view message, uint32_t number, Visit&& visit) {
  read(message, [&](uint32_t label, Reader& in) {
    if (label == bytes(number)) visit(view(in));
  });
}

// The last such field, or nothing.
inline std::string_view payload_of(std::string_view message, uint32_t number) {
  std::string_view found;
  for_each(message, number, [&](std::string_view payload) { found = payload; });
  return found;
}

inline std::optional<int64_t> number_of(std::string_view message, uint32_t number) {
  std::optional<int64_t> found;
  read(message, [&](uint32_t label, Reader& in) {
    if (label == varint(number)) found = in.get_int64();
  });
  return found;
}

inline void add_text(Pieces& out, uint32_t number, std::string_view text) {
  out.copy(field_header(number, text.size()));
  out.copy(text);
}

inline void add_nested(Pieces& out, uint32_t number, const Pieces& message) {
  out.copy(field_header(number, message.size()));
  out.append(message);
}

// Copies `message`, with each field of this number replaced by what rewrite(payload, pieces) makes of it.
template <class Rewrite>
void rewrite_each(std::string_view message, uint32_t number, Pieces& out, Rewrite&& rewrite) {
  for_each_field(message, [&](const Field& field) {
    if (field.label != bytes(number)) return out.borrow(field.whole);
    Pieces inner;
    rewrite(field.payload, inner);
    add_nested(out, number, inner);
  });
}

}  // namespace whynan::wire
