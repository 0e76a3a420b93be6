#include "whynan/trace/codec.h"

#include <fmt/core.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <protozero/pbf_reader.hpp>
#include <protozero/pbf_writer.hpp>

#include "whynan/base/error.h"
#include "whynan/trace/schema.h"

namespace whynan {
namespace {

using protozero::pbf_reader;
using protozero::pbf_wire_type;
using protozero::pbf_writer;
using schema::StoredHealth;

template <class T>
concept Integer = std::is_integral_v<T> || std::is_enum_v<T>;
template <class T>
concept Message = !std::is_null_pointer_v<decltype(schema::kMembers<T>)>;
template <class T>
constexpr bool kIsOptional = false;
template <class T>
constexpr bool kIsOptional<std::optional<T>> = true;

uint32_t flags_of(const Health& health) {
  return (health.has_nan ? 1U : 0U) | (health.has_pos_inf ? 2U : 0U) | (health.has_neg_inf ? 4U : 0U);
}

// In floating point, since a damaged trace's counts may overflow.
template <class Counts>
long double finite_values(const Counts& h) {
  if ((h.known & Health::kSignCounts) != 0) return static_cast<long double>(h.negative) + h.zero + h.positive;
  return static_cast<long double>(h.count) - h.nan - h.neg_inf - h.pos_inf;
}

StoredHealth stored(const Health& h) {
  // The deviation, unlike the variance, fits a double whenever the values do.
  const long double variance = finite_values(h) > 0 ? h.m2 / finite_values(h) : 0;
  return {h.known,     flags_of(h), h.count,    h.largest, h.nan,
          h.neg_inf,   h.pos_inf,   h.negative, h.zero,    h.positive,
          h.subnormal, h.min,       h.max,      h.mean,    static_cast<double>(std::sqrt(variance))};
}

Health restored(const StoredHealth& s) {
  return {.known = s.known,
          .has_nan = (s.flags & 1U) != 0,
          .has_pos_inf = (s.flags & 2U) != 0,
          .has_neg_inf = (s.flags & 4U) != 0,
          .count = s.count,
          .largest = s.largest,
          .nan = s.nan,
          .neg_inf = s.neg_inf,
          .pos_inf = s.pos_inf,
          .negative = s.negative,
          .zero = s.zero,
          .positive = s.positive,
          .subnormal = s.subnormal,
          .min = s.min,
          .max = s.max,
          .mean = s.mean,
          .m2 = finite_values(s) * s.deviation * s.deviation};
}

template <class T, class Visit>
void for_each_member(T& message, Visit visit) {
  uint32_t field = 0;
  std::apply([&](auto... member) { (visit(++field, message.*member), ...); },
             schema::kMembers<std::remove_const_t<T>>);
}

template <class T>
bool is_default(const T& value) {
  if constexpr (std::is_same_v<T, double>) {
    return std::bit_cast<uint64_t>(value) == 0;
  } else if constexpr (Integer<T> || std::is_same_v<T, SourceFacts>) {
    return value == T{};
  } else if constexpr (std::is_same_v<T, std::string> || std::is_same_v<T, Shape>) {
    return value.empty();
  } else {
    return false;
  }
}

template <class T>
void write(pbf_writer& out, uint32_t field, const T& value) {
  if constexpr (Integer<T>) {
    out.add_uint64(field, static_cast<uint64_t>(value));
  } else if constexpr (std::is_same_v<T, double>) {
    out.add_double(field, value);
  } else if constexpr (std::is_same_v<T, std::string>) {
    out.add_string(field, value);
  } else if constexpr (std::is_same_v<T, Shape>) {
    if (value.empty()) out.add_string(field, "");  // rank 0, as opposed to unknown
    out.add_packed_int64(field, value.begin(), value.end());
  } else if constexpr (std::is_same_v<T, Health>) {
    write(out, field, stored(value));
  } else if constexpr (kIsOptional<T>) {
    if (value) write(out, field, *value);
  } else if constexpr (Message<T>) {
    std::string bytes;
    pbf_writer inner(bytes);
    for_each_member(value, [&](uint32_t number, const auto& member) {
      if (!is_default(member)) write(inner, number, member);
    });
    out.add_message(field, bytes);
  } else {
    for (const auto& item : value) write(out, field, item);
  }
}

void expect(const pbf_reader& in, pbf_wire_type type) {
  if (in.wire_type() != type) throw Error(fmt::format("field {} has the wrong type", in.tag()));
}

// So that steps and counts can be added and subtracted.
void expect_sound(int64_t number) {
  constexpr int64_t kMax = int64_t{1} << 61U;
  if (number < -kMax || number > kMax) throw Error("a step or a count is impossibly large");
}

// Its users index by its buckets, and add its counts up.
void expect_sound(const Histogram& histogram) {
  constexpr int64_t kMaxValues = int64_t{1} << 40U;
  bool is_sound = histogram.buckets.size() == histogram.counts.size() && histogram.left_out >= 0 &&
                  histogram.left_out <= kMaxValues;
  for (size_t index = 0; is_sound && index < histogram.buckets.size(); ++index) {
    const int64_t bucket = histogram.buckets[index];
    const int64_t count = histogram.counts[index];
    is_sound = bucket > (index == 0 ? -1 : histogram.buckets[index - 1]) &&
               bucket < std::ssize(bucket_limits()) && count >= 0 && count <= kMaxValues;
  }
  if (!is_sound) throw Error("a histogram has impossible buckets");
}

template <class T>
void read(pbf_reader& in, T& value) {
  if constexpr (Integer<T>) {
    expect(in, pbf_wire_type::varint);
    value = static_cast<T>(in.get_uint64());
    if constexpr (std::is_same_v<T, int64_t>) expect_sound(value);
  } else if constexpr (std::is_same_v<T, double>) {
    expect(in, pbf_wire_type::fixed64);
    value = in.get_double();
  } else if constexpr (std::is_same_v<T, std::string>) {
    expect(in, pbf_wire_type::length_delimited);
    value = in.get_string();
  } else if constexpr (std::is_same_v<T, Shape>) {
    expect(in, pbf_wire_type::length_delimited);
    for (const int64_t extent : in.get_packed_int64()) value.push_back(extent);
  } else if constexpr (std::is_same_v<T, Health>) {
    StoredHealth health;
    read(in, health);
    value = restored(health);
  } else if constexpr (kIsOptional<T>) {
    read(in, value.emplace());
  } else if constexpr (Message<T>) {
    expect(in, pbf_wire_type::length_delimited);
    for (pbf_reader inner = in.get_message(); inner.next();) {
      const uint32_t field = inner.tag();
      if (field > std::tuple_size_v<decltype(schema::kMembers<T>)>) inner.skip();
      for_each_member(value, [&](uint32_t number, auto& member) {
        if (number == field) read(inner, member);
      });
    }
    if constexpr (std::is_same_v<T, Histogram>) expect_sound(value);
  } else {
    read(in, value.emplace_back());
  }
}

template <size_t kIndex = 0>
void read_record(pbf_reader& in, std::string_view process, const RecordHandler& handle) {
  if constexpr (kIndex == std::variant_size_v<Record>) {
    in.skip();
  } else if (in.tag() == schema::kFirstRecordField + kIndex) {
    Record record(std::in_place_index<kIndex>);
    read(in, std::get<kIndex>(record));
    handle(process, std::move(record));
  } else {
    read_record<kIndex + 1>(in, process, handle);
  }
}

// The id of the next record, if that is a stack.
std::optional<uint32_t> stack_ahead(pbf_reader in) {
  constexpr uint32_t kStackIndex = 2;
  static_assert(std::is_same_v<std::variant_alternative_t<kStackIndex, Record>, Stack>);
  if (in.tag() != schema::kFirstRecordField + kStackIndex) return std::nullopt;
  expect(in, pbf_wire_type::length_delimited);
  pbf_reader stack = in.get_message();
  return stack.next(1, pbf_wire_type::varint) ? stack.get_uint32() : 0;
}

// Writes the same bytes as `write`, for the one record that every op pays for. Its messages are under 128
// bytes, so each length is one byte that is filled in afterwards.
class ShortMessage {
 public:
  static constexpr size_t kMaxOperands = 6;
  static constexpr size_t kMaxRank = 6;
  // More than the longest event within these limits. It is no member, since then `end_` would have to be read
  // again after each byte.
  using Bytes = std::array<char, 1024>;

  explicit ShortMessage(Bytes& bytes) : begin_(bytes.data()), end_(begin_) {}

  void add(uint32_t field, uint64_t value) {
    tag(field, pbf_wire_type::varint);
    add_bare(value);
  }
  void add_bare(uint64_t value) {
    for (; value >= 0x80U; value >>= 7U) *end_++ = static_cast<char>(value | 0x80U);
    *end_++ = static_cast<char>(value);
  }
  void add_double(uint32_t field, double value) {
    tag(field, pbf_wire_type::fixed64);
    std::memcpy(end_, &value, sizeof value);
    end_ += sizeof value;
  }
  template <class Fill>
  void nest(uint32_t field, Fill fill) {
    tag(field, pbf_wire_type::length_delimited);
    char* length = end_++;
    fill();
    fits_ = fits_ && end_ - length <= 128;
    *length = static_cast<char>(end_ - length - 1);
  }
  void add(uint32_t field, ValueId id) {
    nest(field, [&] {
      add(1, id.storage);
      add(2, id.version);
    });
  }
  bool append_to(std::string& block) const {
    if (fits_) block.append(begin_, static_cast<size_t>(end_ - begin_));
    return fits_;
  }

 private:
  void tag(uint32_t field, pbf_wire_type type) {
    *end_++ = static_cast<char>(field << 3U | static_cast<uint32_t>(type));
  }

  char* begin_;
  char* end_;
  bool fits_ = true;
};

[[gnu::flatten]] bool append_short_event(std::string& block, const EventView& event) {
  if (event.inputs.size() + event.outputs.size() > ShortMessage::kMaxOperands) return false;
  for (const OutputView& output : event.outputs) {
    const bool only_checked = (output.health->known & ~Health::kChecked) == 0;
    if (!only_checked || output.hash || output.histogram != nullptr ||
        output.shape.size() > ShortMessage::kMaxRank)
      return false;
  }
  constexpr uint32_t kEventIndex = 4;
  static_assert(std::is_same_v<std::variant_alternative_t<kEventIndex, Record>, Event>);
  ShortMessage::Bytes bytes;
  ShortMessage out(bytes);
  out.nest(schema::kFirstRecordField + kEventIndex, [&] {
    out.add(1, event.sequence);
    out.add(2, event.site);
    out.add(3, static_cast<uint64_t>(event.step));
    for (const ValueId input : event.inputs) out.add(4, input);
    for (const OutputView& output : event.outputs) {
      out.nest(5, [&] {
        out.add(1, output.value);
        out.add(2, static_cast<uint64_t>(output.dtype));
        out.nest(3, [&] {
          for (const int64_t extent : output.shape) out.add_bare(static_cast<uint64_t>(extent));
        });
        out.nest(4, [&] {
          out.add(1, output.health->known);
          if (output.health->has_non_finite()) out.add(2, flags_of(*output.health));
          out.add(3, static_cast<uint64_t>(output.health->count));
          out.add_double(4, output.health->largest);
        });
      });
    }
  });
  return out.append_to(block);
}

}  // namespace

std::string begin_block(std::string_view process) {
  std::string block;
  pbf_writer out(block);
  out.add_uint32(schema::kVersionField, kTraceVersion);
  out.add_string(schema::kProcessField, std::string(process));
  return block;
}

void append_record(std::string& block, const Record& record) {
  pbf_writer out(block);
  const auto field = static_cast<uint32_t>(schema::kFirstRecordField + record.index());
  std::visit([&](const auto& message) { write(out, field, message); }, record);
}

void append_event(std::string& block, const EventView& event) {
  if (append_short_event(block, event)) return;
  Event owned{event.sequence, event.site, event.step, {event.inputs.begin(), event.inputs.end()}};
  for (const OutputView& output : event.outputs) {
    owned.outputs.push_back({output.value, output.dtype, Shape(output.shape.begin(), output.shape.end()),
                             *output.health, output.hash});
    if (output.histogram != nullptr) owned.outputs.back().histogram = *output.histogram;
  }
  append_record(block, std::move(owned));
}

void decode_block(std::string_view block, const RecordHandler& handle, const StackFilter& wants) try {
  pbf_reader in(block.data(), block.size());
  uint32_t version = 0;
  if (in.next() && in.tag() == schema::kVersionField) read(in, version);
  if (version == 0) throw Error("not a whynan trace");
  if (version > kTraceVersion) {
    throw Error(fmt::format("format version {} is newer than this whynan's {}: upgrade whynan", version,
                            kTraceVersion));
  }
  std::string process;
  while (in.next()) {
    if (in.tag() == schema::kProcessField) {
      read(in, process);
    } else if (const std::optional<uint32_t> stack = wants ? stack_ahead(in) : std::nullopt;
               stack && !wants(*stack)) {
      in.skip();
    } else {
      read_record(in, process, handle);
    }
  }
} catch (const protozero::exception& error) {
  throw Error(fmt::format("malformed record ({})", error.what()));
}

}  // namespace whynan
