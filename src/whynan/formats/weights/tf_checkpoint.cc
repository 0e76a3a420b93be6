#include <fmt/core.h>

#include "whynan/base/crc32c.h"
#include "whynan/formats/model/fields.h"
#include "whynan/formats/tensorflow/tensor.h"
#include "whynan/formats/weights/parsers.h"

// The .index file is a sorted table in LevelDB's format, from each key to a BundleEntryProto.
namespace whynan::weights {
namespace {

constexpr std::string_view kTableMagic = "\x57\xfb\x80\x8b\x24\x75\x47\xdb";
constexpr size_t kFooterBytes = 48;
constexpr int64_t kResource = 20;
constexpr int64_t kVariant = 21;

uint64_t take_varint(Cursor& in) {
  const char* at = in.rest().data();
  try {
    const uint64_t number = protozero::decode_varint(&at, at + in.rest().size());
    in.take(at - in.rest().data());
    return number;
  } catch (const protozero::exception&) {
    throw Error("its table has a malformed number");
  }
}

// Checks and returns the block that `handle` points to, which must start at or after `least_offset`.
std::string_view take_block(std::string_view file, Cursor& handle, uint64_t& least_offset) {
  const uint64_t offset = take_varint(handle);
  const uint64_t size = take_varint(handle);
  if (offset < least_offset || offset > file.size()) throw Error("a block of its table is out of range");
  Cursor in(file.substr(offset));
  const std::string_view block = in.take(size);
  const std::string_view compression = in.take(1);
  if (in.number<uint32_t>() != mask_crc32c(extend_crc32c(extend_crc32c(0, block), compression)))
    throw Error("a block of its table does not match its checksum");
  if (compression[0] != 0)
    throw Error("its table is compressed, as only the V1 checkpoints of TensorFlow 0.x are");
  least_offset = offset + size;
  return block;
}

template <class Visit>
void for_each_row(std::string_view block, Visit visit) {
  // The block ends in a list of offsets for searching it, and their number.
  const uint64_t offsets =
      Cursor(block.substr(block.size() - std::min<size_t>(block.size(), 4))).number<uint32_t>();
  if (4 * (offsets + 1) > block.size()) throw Error("a block of its table is malformed");
  std::string key;
  for (Cursor in(block.substr(0, block.size() - 4 * (offsets + 1))); !in.rest().empty();) {
    const uint64_t shared = take_varint(in);
    const uint64_t added = take_varint(in);
    const uint64_t value_size = take_varint(in);
    if (shared > key.size()) throw Error("a block of its table is malformed");
    key.erase(shared).append(in.take(added));
    visit(key, in.take(value_size));
  }
}

using Table = std::map<std::string, std::string_view>;

Table read_table(std::string_view file) {
  if (!is_tf_index(file))
    throw Error("not a TensorFlow checkpoint's index, or cut short (truncated): it lacks the table's footer");
  Cursor footer(file.substr(file.size() - kFooterBytes));
  take_varint(footer);  // the handle of a block that checkpoints leave empty
  take_varint(footer);
  uint64_t anywhere = 0;
  uint64_t least_offset = 0;
  size_t key_bytes = 0;
  Table table;
  for_each_row(take_block(file, footer, anywhere), [&](const std::string&, std::string_view value) {
    Cursor handle(value);
    for_each_row(take_block(file, handle, least_offset), [&](const std::string& key, std::string_view entry) {
      key_bytes += key.size();
      if (table.size() > kMaxTensors || key_bytes > kMaxKeyBytes) throw_too_many();
      table.emplace(key, entry);
    });
  });
  return table;
}

// A signed number in TensorFlow's OrderedCode: big-endian, with as many leading bits flipped as it has bytes.
std::string ordered_code(int64_t number) {
  const int size =
      static_cast<int>(std::bit_width(static_cast<uint64_t>(number < 0 ? ~number : number))) / 7 + 1;
  std::string code;
  for (int byte = size; byte-- > 0;) code += static_cast<char>(number >> std::min(8 * byte, 63));
  for (int bit = 0; bit < size; ++bit) code[bit / 8] = static_cast<char>(code[bit / 8] ^ (0x80 >> (bit % 8)));
  return code;
}

// Of a BundleEntryProto or a TensorProto.
Shape shape_in_proto(std::string_view entry) {
  Shape shape;
  wire::for_each(wire::payload_of(entry, 2), 2,
                 [&](std::string_view axis) { add_axis(shape, wire::number_of(axis, 1).value_or(0)); });
  checked_count(shape);
  return shape;
}

// Part of a partitioned variable.
struct Slice {
  std::string row_key;
  std::string label;  // as in [0:4,:]
  int64_t first_row = 0;
  Array array;
};

Slice slice_of(std::string_view key, std::string_view proto) {
  Slice slice;
  std::string extents;
  size_t rank = 0;
  wire::for_each(proto, 1, [&](std::string_view extent) {
    const int64_t start = wire::number_of(extent, 1).value_or(0);
    const int64_t length = wire::number_of(extent, 2).value_or(-1);
    if (rank == kMaxRank) throw Error("a slice has too many axes");
    if (rank++ == 0) slice.first_row = start;
    extents += ordered_code(start) + ordered_code(length);
    slice.label += rank == 1 ? "" : ",";
    slice.label += length < 0 ? ":" : fmt::format("{}:{}", start, static_cast<uint64_t>(start) + length);
  });
  slice.row_key = fmt::format("{0}{1}{0}\x01\x01{2}{3}", '\0', key, static_cast<char>(rank), extents);
  return slice;
}

class BundleReader {
 public:
  explicit BundleReader(Listing& out) : out_(out), table_(read_table(out.bytes())) {}

  void list() {
    const auto header = table_.find("");
    shards_ = header == table_.end() ? 0 : wire::number_of(header->second, 1).value_or(0);
    if (shards_ < 1)
      throw Error("its table has no bundle header, as in the V1 checkpoints of TensorFlow 0.x");
    is_big_endian_ = wire::number_of(header->second, 2) == 1;
    // The header has no key, and those of slices start with a 0.
    for (auto row = table_.lower_bound("\x01"); row != table_.end(); ++row)
      out_.naming(row->first, [&] { add_variable(row->first, row->second); });
  }

 private:
  void add_variable(const std::string& key, std::string_view entry) {
    const int64_t type = wire::number_of(entry, 1).value_or(0);
    if (type == tf::kString || type == kResource || type == kVariant) return;
    const DType dtype = tf::dtype_of(static_cast<tf::DataType>(type));
    if (dtype == DType::kUnknown) return out_.fail_type(key, fmt::format("{} of TensorFlow", type));
    std::vector<Slice> slices;
    bool is_sliced = false;
    wire::for_each(entry, 7, [&](std::string_view proto) {
      is_sliced = true;
      Slice slice = slice_of(key, proto);
      auto row = table_.extract(slice.row_key);  // so that none serves twice
      if (row.empty()) throw Error(fmt::format("its slice [{}] is missing", slice.label));
      std::optional<Array> array = array_of(key, row.mapped(), dtype);
      if (!array) return;
      slice.array = std::move(*array);
      slices.push_back(std::move(slice));
    });
    if (is_sliced) return add_slices(key, shape_in_proto(entry), std::move(slices));
    if (std::optional<Array> array = array_of(key, entry, dtype)) out_.add(key, std::move(*array));
  }

  // Nothing if its shard is missing.
  std::optional<Array> array_of(std::string_view key, std::string_view entry, DType dtype) {
    const int64_t shard = wire::number_of(entry, 3).value_or(0);
    if (shard < 0 || shard >= shards_)
      throw Error(fmt::format("its shard {} of {} is out of range", shard, shards_));
    std::filesystem::path path = out_.path();
    const std::optional<Blob> file =
        out_.data_file(path.replace_extension(fmt::format(".data-{:05}-of-{:05}", shard, shards_)));
    if (!file) return std::nullopt;
    Blob blob = part_of(*file, wire::number_of(entry, 4).value_or(0), wire::number_of(entry, 5).value_or(0));
    wire::read(entry, [&](uint32_t label, wire::Reader& in) {
      if (label != wire::fixed32(6)) return;
      blob.check = Blob::kTensorFlowCrc;
      blob.checksum = in.get_fixed32();
    });
    out_.reserve(key, blob);
    Array array{blob, 0, dtype, shape_in_proto(entry), {}, is_big_endian_};
    if (span_of(array) != blob.size)
      throw Error(fmt::format("its shape and dtype need {} bytes, but it has {}", span_of(array), blob.size));
    return array;
  }

  // Slices of whole rows are read one after another as one tensor. Others are a tensor each.
  void add_slices(const std::string& key, const Shape& shape, std::vector<Slice> slices) {
    std::ranges::stable_sort(slices, {}, &Slice::first_row);
    int64_t rows = 0;
    const auto follows = [&](const Slice& slice) {
      const Shape& part = slice.array.shape;
      if (part.empty() || part.size() != shape.size() || slice.first_row != rows || rows > shape[0])
        return false;
      rows += part[0];
      return std::equal(part.begin() + 1, part.end(), shape.begin() + 1);
    };
    if (slices.empty() || !std::ranges::all_of(slices, follows) || rows != shape[0]) {
      for (Slice& slice : slices) out_.add(fmt::format("{}[{}]", key, slice.label), std::move(slice.array));
      return;
    }
    const Array& first = slices.front().array;
    StoredTensor tensor{.file = first.blob.source->path,
                        .key = key,
                        .dtype = first.dtype,
                        .shape = shape,
                        .bytes = element_count(shape) * info(first.dtype).size};
    tensor.read = [slices = std::move(slices)](const PieceHandler& handle) {
      int64_t before = 0;
      for (const Slice& slice : slices) {
        read_array(slice.array,
                   [&](const TensorView& piece, int64_t start) { handle(piece, before + start); });
        before += element_count(slice.array.shape);
      }
    };
    out_.add(std::move(tensor));
  }

  Listing& out_;
  Table table_;
  int64_t shards_ = 0;
  bool is_big_endian_ = false;
};

// As in ONNX, a lone number is the program's own bound or fill value, and no weight.
void add_constant(const std::string& key, std::string_view tensor, Listing& out) {
  const DType dtype = tf::dtype_of(static_cast<tf::DataType>(wire::number_of(tensor, 1).value_or(0)));
  if (!is_inexact(dtype)) return;
  const Shape shape = shape_in_proto(tensor);
  const auto element_bytes = static_cast<size_t>(info(dtype).size);
  // tensor_content, and the lists that are packed like it.
  for (const uint32_t field : {4, 5, 6, 9, 12}) {
    const std::string_view values = wire::payload_of(tensor, field);
    if (values.size() <= element_bytes) continue;
    const Shape listed = {std::ssize(values) / info(dtype).size};
    // A list may leave out repeats of its last value.
    out.add(key, {out.blob_of(values), 0, dtype,
                  field == 4 || listed[0] >= element_count(shape) ? shape : listed});
    return;
  }
  constexpr size_t kMaxVarintBytes = 3;  // of a 16-bit float
  if (wire::payload_of(tensor, 13).size() > kMaxVarintBytes)
    out.skip(key, "a list of 16-bit floats is not read");
}

void add_constants(std::string_view body, uint32_t nodes_field, std::string_view prefix, Listing& out) {
  wire::for_each(body, nodes_field, [&](std::string_view node) {
    if (wire::payload_of(node, 2) != "Const") return;
    const std::string key = fmt::format("{}{}", prefix, wire::payload_of(node, 1));
    wire::for_each(node, 5, [&](std::string_view attribute) {
      if (wire::payload_of(attribute, 1) == "value")
        out.naming(key, [&] { add_constant(key, wire::payload_of(wire::payload_of(attribute, 2), 8), out); });
    });
  });
}

}  // namespace

void list_tf_constants(Listing& out) {
  if (wire::payload_of(out.bytes(), 2).empty()) throw Error("not a SavedModel: it has no graph");
  wire::for_each(out.bytes(), 2, [&](std::string_view meta_graph) {
    const std::string_view graph = wire::payload_of(meta_graph, 2);
    add_constants(graph, 1, "", out);
    wire::for_each(wire::payload_of(graph, 2), 1, [&](std::string_view function) {
      // The number that ends a function's name differs from one save to the next.
      const std::string_view name = wire::payload_of(wire::payload_of(function, 1), 1);
      add_constants(function, 3, excerpt(name.substr(0, name.find_last_not_of("_0123456789") + 1)) + "/",
                    out);
    });
    // Only the graph can tell that the variables were left behind.
    bool has_variables = false;
    wire::for_each(graph, 1, [&](std::string_view node) {
      const std::string_view op = wire::payload_of(node, 2);
      has_variables = has_variables || op == "VarHandleOp" || op == "VariableV2";
    });
    std::error_code missing;
    if (has_variables && !exists(out.path().parent_path() / "variables" / "variables.index", missing))
      out.fail("", "its variables/variables.index is missing");
  });
}

bool is_tf_index(std::string_view bytes) {
  return bytes.size() >= kFooterBytes && bytes.ends_with(kTableMagic);
}

void list_tf_checkpoint(Listing& out) { BundleReader(out).list(); }

}  // namespace whynan::weights
