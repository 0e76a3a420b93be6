#include <fmt/core.h>

#include <cstring>

#include "whynan/formats/weights/parsers.h"

namespace whynan::weights {
namespace {

constexpr int kMaxArrayDepth = 16;
constexpr uint32_t kUInt32Value = 4;
constexpr uint32_t kStringValue = 8;
constexpr uint32_t kArrayValue = 9;

// One of ggml's types. A quantised one keeps `scales` adjacent numbers of type `dtype` in each block: its
// scale and perhaps its minimum. All else in a block is integers, so only these can make a weight NaN.
struct GgmlType {
  uint32_t code;
  std::string_view name;  // empty unless quantised
  DType dtype;
  int block_elements = 1;
  int block_bytes = 0;
  int scale_offset = 0;
  int scales = 1;
};

using enum DType;
constexpr uint32_t kIq1M = 29;
constexpr uint32_t kNvFp4 = 40;  // each of its scales serves a quarter of the block
constexpr std::array<GgmlType, 34> kGgmlTypes = {{
    {0, "", kFloat32},
    {1, "", kFloat16},
    {2, "Q4_0", kFloat16, 32, 18},
    {3, "Q4_1", kFloat16, 32, 20, 0, 2},
    {6, "Q5_0", kFloat16, 32, 22},
    {7, "Q5_1", kFloat16, 32, 24, 0, 2},
    {8, "Q8_0", kFloat16, 32, 34},
    {9, "Q8_1", kFloat32, 32, 40, 0, 2},
    {10, "Q2_K", kFloat16, 256, 84, 80, 2},
    {11, "Q3_K", kFloat16, 256, 110, 108},
    {12, "Q4_K", kFloat16, 256, 144, 0, 2},
    {13, "Q5_K", kFloat16, 256, 176, 0, 2},
    {14, "Q6_K", kFloat16, 256, 210, 208},
    {15, "Q8_K", kFloat32, 256, 292},
    {16, "IQ2_XXS", kFloat16, 256, 66},
    {17, "IQ2_XS", kFloat16, 256, 74},
    {18, "IQ3_XXS", kFloat16, 256, 98},
    {19, "IQ1_S", kFloat16, 256, 50},
    {20, "IQ4_NL", kFloat16, 32, 18},
    {21, "IQ3_S", kFloat16, 256, 110},
    {22, "IQ2_S", kFloat16, 256, 82},
    {23, "IQ4_XS", kFloat16, 256, 136},
    {24, "", kInt8},
    {25, "", kInt16},
    {26, "", kInt32},
    {27, "", kInt64},
    {28, "", kFloat64},
    {kIq1M, "IQ1_M", kFloat16, 256, 56, 48},
    {30, "", kBFloat16},
    {34, "TQ1_0", kFloat16, 256, 54, 52},
    {35, "TQ2_0", kFloat16, 256, 66, 64},
    {39, "MXFP4", kFloat8E8M0FNU, 32, 17},
    {kNvFp4, "NVFP4", kFloat8E4M3FN, 64, 36, 0, 4},
    {41, "Q1_0", kFloat16, 128, 18},
}};

struct TensorInfo {
  std::string_view key;
  Shape shape;
  uint32_t type = 0;
  uint64_t offset = 0;
};

std::string_view take_string(Cursor& in) { return in.take(in.number<uint64_t>()); }

void skip_values(Cursor& in, uint32_t type, uint64_t count, int depth) {
  constexpr std::array<uint64_t, 13> kSizes = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
  if (type >= kSizes.size())
    throw Error(fmt::format("its metadata has a value of the unknown type {}", type));
  if (depth > kMaxArrayDepth)
    throw Error(fmt::format("its metadata is nested past the limit of {} levels", kMaxArrayDepth));
  if (type == kStringValue) {
    while (count-- > 0) take_string(in);
  } else if (type == kArrayValue) {
    while (count-- > 0) {
      const auto inner = in.number<uint32_t>();
      skip_values(in, inner, in.number<uint64_t>(), depth + 1);
    }
  } else {
    in.take(std::min<uint64_t>(count, in.rest().size() + 1) * kSizes[type]);
  }
}

// Returns the alignment of the data.
uint32_t read_metadata(Cursor& in, uint64_t count) {
  uint32_t alignment = 32;
  while (count-- > 0) {
    const std::string_view key = take_string(in);
    const auto type = in.number<uint32_t>();
    if (key == "general.alignment" && type == kUInt32Value) {
      alignment = in.number<uint32_t>();
    } else {
      skip_values(in, type, 1, 0);
    }
  }
  if (!std::has_single_bit(alignment))
    throw Error(fmt::format("its alignment {} is no power of two", alignment));
  return alignment;
}

TensorInfo read_entry(Cursor& in) {
  TensorInfo entry{take_string(in)};
  const auto rank = in.number<uint32_t>();
  if (rank > kMaxRank) throw Error(about(entry.key, fmt::format("its shape has {} axes", rank)));
  entry.shape.resize(rank);
  for (size_t axis = rank; axis-- > 0;) entry.shape[axis] = in.number<int64_t>();  // innermost first
  entry.type = in.number<uint32_t>();
  entry.offset = in.number<uint64_t>();
  return entry;
}

// IQ1_M spreads its scale over the top four bits of four words.
uint16_t gather_nibbles(std::string_view words, bool is_big_endian) {
  Cursor in(words);
  in.is_big_endian = is_big_endian;
  uint32_t scale = 0;
  for (uint32_t shift = 0; shift < 16; shift += 4) scale |= (in.number<uint16_t>() / 4096U) << shift;
  return static_cast<uint16_t>(scale);
}

void read_scales(const Blob& blob, const GgmlType& type, bool is_big_endian, const PieceHandler& handle) {
  const uint64_t piece_bytes = kMappedPieceBytes / type.block_bytes * type.block_bytes;
  const size_t width = static_cast<size_t>(type.scales) * info(type.dtype).size;
  BlobReader reader(blob);
  std::string scales;
  int64_t first = 0;
  for (uint64_t done = 0; done < blob.size; done += piece_bytes) {
    const std::string_view blocks = reader.take(std::min(piece_bytes, blob.size - done));
    scales.resize(blocks.size() / type.block_bytes * width);
    for (size_t from = type.scale_offset, to = 0; to < scales.size(); from += type.block_bytes, to += width) {
      if (type.code == kIq1M) {
        const uint16_t scale = gather_nibbles(blocks.substr(from), is_big_endian);
        std::memcpy(&scales[to], &scale, sizeof scale);
      } else {
        std::memcpy(&scales[to], &blocks[from], width);
      }
    }
    if (is_big_endian && type.code != kIq1M) swap_bytes(scales, type.dtype);
    first += hand_over(scales, type.dtype, first, handle);
  }
}

void add_info(const TensorInfo& entry, const Blob& data, bool is_big_endian, Listing& out) {
  const int64_t count = checked_count(entry.shape);
  const GgmlType* type = std::ranges::find(kGgmlTypes, entry.type, &GgmlType::code);
  if (type == kGgmlTypes.end()) return out.fail_type(entry.key, fmt::format("{} of ggml", entry.type));
  const int64_t row = entry.shape.empty() ? 1 : entry.shape.back();
  if (row % type->block_elements != 0)
    throw Error(fmt::format("its rows of {} are no whole number of {} blocks", row, type->name));
  const int64_t block_bytes = type->name.empty() ? info(type->dtype).size : type->block_bytes;
  const Blob blob = part_of(data, entry.offset, count / type->block_elements * block_bytes);
  out.reserve(entry.key, blob);
  if (type->name.empty()) {
    out.add(entry.key, {blob, 0, type->dtype, entry.shape, {}, is_big_endian});
    return;
  }
  out.add({.key = std::string(entry.key),
           .type = std::string(type->name),
           .dtype = type->dtype,
           .shape = entry.shape,
           .is_quantised = true,
           .bytes = static_cast<int64_t>(blob.size),
           .read = [=](const PieceHandler& handle) { read_scales(blob, *type, is_big_endian, handle); },
           .block_elements = type->block_elements / (type->code == kNvFp4 ? type->scales : 1)});
}

}  // namespace

void list_gguf(Listing& out) {
  Cursor in(out.bytes());
  if (in.take(4) != "GGUF") throw Error("not a GGUF file: it lacks the magic bytes");
  auto version = in.number<uint32_t>();
  in.is_big_endian = version > 0xFFFF;  // nothing else tells the byte order
  if (in.is_big_endian) version = __builtin_bswap32(version);
  if (version != 2 && version != 3)
    throw Error(fmt::format("GGUF version {}; only 2 and 3 are read", version));
  const auto count = in.number<uint64_t>();
  if (count > kMaxTensors) throw_too_many();
  const uint32_t alignment = read_metadata(in, in.number<uint64_t>());
  std::vector<TensorInfo> entries;
  while (entries.size() < count) entries.push_back(read_entry(in));
  const size_t padding = (alignment - (out.bytes().size() - in.rest().size()) % alignment) % alignment;
  const Blob data = out.blob_of(in.rest().substr(std::min(padding, in.rest().size())));
  for (const TensorInfo& entry : entries)
    out.naming(entry.key, [&] { add_info(entry, data, in.is_big_endian, out); });
}

}  // namespace whynan::weights
