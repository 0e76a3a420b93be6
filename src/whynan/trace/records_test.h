#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <bit>
#include <cstdlib>
#include <fstream>
#include <numeric>
#include <protozero/pbf_writer.hpp>
#include <random>

#include "whynan/base/error.h"
#include "whynan/base/file.h"
#include "whynan/base/framing.h"
#include "whynan/trace/reader.h"
#include "whynan/trace/run_folder.h"
#include "whynan/trace/schema.h"
#include "whynan/trace/writer.h"

// What the tests of records and of files share.
namespace whynan {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;
using Random = std::mt19937_64;

// Visits the parts of any stored type, so that a new member is tested as soon as the schema has it.
template <class T, class Visit>
void for_each_part(T& value, Visit visit) {
  if constexpr (std::is_same_v<std::remove_const_t<T>, Health>) {
    std::apply([&](auto&... part) { (visit(part), ...); },
               std::tie(value.known, value.has_nan, value.has_pos_inf, value.has_neg_inf, value.count,
                        value.largest, value.nan, value.neg_inf, value.pos_inf, value.negative, value.zero,
                        value.positive, value.subnormal, value.min, value.max, value.mean));
  } else if constexpr (requires { value.size(); }) {
    for (auto& item : value) visit(item);
  } else if constexpr (requires { value.has_value(); }) {
    if (value) visit(*value);
  } else {
    std::apply([&](auto... member) { (visit(value.*member), ...); },
               schema::kMembers<std::remove_const_t<T>>);
  }
}

// Doubles are shown by their bits, so that NaN and -0 compare.
template <class T>
std::string shown(const T& value) {
  if constexpr (std::is_same_v<T, Record>) {
    return std::to_string(value.index()) + std::visit([](const auto& one) { return shown(one); }, value);
  } else if constexpr (std::is_same_v<T, double>) {
    return shown(std::bit_cast<uint64_t>(value));
  } else if constexpr (std::is_scalar_v<T>) {
    return std::to_string(static_cast<uint64_t>(value));
  } else {
    std::string text = "{";
    for_each_part(value, [&](const auto& part) { text.append(shown(part)).append(" "); });
    return text + "}";
  }
}

// Others are refused.
inline void make_sound(Histogram& histogram) {
  histogram.counts.resize(histogram.buckets.size());
  int64_t last = -1;
  for (int64_t& bucket : histogram.buckets) last = bucket = last + 1 + (bucket & 0xFF);
  for (int64_t& count : histogram.counts) count &= UINT32_MAX;
  histogram.left_out &= UINT32_MAX;
}

template <class T>
void randomize(T& value, Random& random) {
  // Varints of every length, and many zeros, which are left out of a message.
  const uint64_t shift = random() % 64;
  const uint64_t bits = random() % 4 == 0 ? 0 : random() >> shift;
  if constexpr (std::is_same_v<T, double>) {
    value = std::array<double, 5>{0.0, -0.0, NAN, -INFINITY, std::bit_cast<double>(random())}[bits % 5];
  } else if constexpr (std::is_same_v<T, int64_t>) {
    value = static_cast<int64_t>(shift < 8 ? ~(bits >> 3U) : bits >> 3U);  // three counts still add up
  } else if constexpr (std::is_scalar_v<T>) {
    value = static_cast<T>(bits);
  } else {
    if constexpr (requires { value.size(); }) {
      value.resize(bits % 4);
    } else if constexpr (requires { value.has_value(); }) {
      if (bits != 0) value.emplace();
    }
    for_each_part(value, [&](auto& part) { randomize(part, random); });
    if constexpr (std::is_same_v<T, Histogram>) make_sound(value);
  }
}

template <size_t... kIndex>
std::vector<Record> one_of_each(std::index_sequence<kIndex...> /*indices*/) {
  return {Record(std::in_place_index<kIndex>)...};
}

inline std::string encoded(const std::vector<Record>& records) {
  std::string block = begin_block("p");
  for (const Record& record : records) append_record(block, record);
  return block;
}

inline std::vector<Record> decoded(const std::string& block) {
  std::vector<Record> records;
  decode_block(block, [&](std::string_view process, Record&& record) {
    EXPECT_EQ(process, "p");
    records.push_back(std::move(record));
  });
  return records;
}

inline std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

// One protobuf field each.
inline std::string whole(uint32_t field, int64_t value) {
  std::string bytes;
  protozero::pbf_writer(bytes).add_int64(field, value);
  return bytes;
}
inline std::string real(uint32_t field, double value) {
  std::string bytes;
  protozero::pbf_writer(bytes).add_double(field, value);
  return bytes;
}
inline std::string text(uint32_t field, const std::string& value) {
  std::string bytes;
  protozero::pbf_writer(bytes).add_string(field, value);
  return bytes;
}
inline std::string message(uint32_t field, std::initializer_list<std::string> fields) {
  return text(field, std::accumulate(fields.begin(), fields.end(), std::string()));
}
inline std::string header() { return whole(1, 1) + text(2, "p"); }

inline void expect_stored_as(const Record& record, const std::string& bytes) {
  EXPECT_EQ(shown(decoded(header() + bytes)), shown(std::vector{record}));
  EXPECT_EQ(encoded({record}), header() + bytes);
}

}  // namespace whynan
