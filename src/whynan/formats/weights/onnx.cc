#include "whynan/formats/onnx/onnx.h"

#include <fmt/core.h>

#include <charconv>
#include <set>

#include "whynan/base/paths.h"
#include "whynan/formats/onnx/schema.h"
#include "whynan/formats/weights/parsers.h"

namespace whynan::weights {
namespace {

namespace fs = std::filesystem;
using wire::for_each;
using wire::number_of;
using wire::payload_of;

constexpr int kMaxGraphDepth = 64;
constexpr uint32_t kModelOpsets = 8;

// Fields of TensorProto.
enum Field : uint32_t {
  kDims = 1,
  kDataType = 2,
  kFloatData = 4,
  kInt32Data = 5,
  kInt64Data = 7,
  kName = 8,
  kRawData = 9,
  kDoubleData = 10,
  kUInt64Data = 11,
  kExternalData = 13,
  kDataLocation = 14,
};

struct ElementType {
  DType dtype = DType::kUnknown;
  std::string_view packed_name;
  int packed_bits = 0;
};

constexpr int64_t kStringType = 8;

ElementType type_of(int64_t code) {
  constexpr int64_t kFirstLate = 21;
  constexpr std::array<ElementType, 8> kLate = {{{DType::kUInt8, "uint4", 4},
                                                 {DType::kUInt8, "int4", 4},
                                                 {DType::kUInt8, "float4_e2m1", 4},
                                                 {DType::kFloat8E8M0FNU},
                                                 {DType::kUInt8, "uint2", 2},
                                                 {DType::kUInt8, "int2", 2},
                                                 {DType::kUInt8, "float6_e2m3", 6},
                                                 {DType::kUInt8, "float6_e3m2", 6}}};
  const bool is_late = code >= kFirstLate && code - kFirstLate < std::ssize(kLate);
  return is_late ? kLate[code - kFirstLate] : ElementType{onnx::dtype_of(code)};
}

// Where the values are without raw_data. Narrow floats are there as the integers of their bits.
Field list_for(DType dtype) {
  switch (info(dtype).part) {
    case DType::kFloat32:
      return kFloatData;
    case DType::kFloat64:
      return kDoubleData;
    case DType::kInt64:
      return kInt64Data;
    case DType::kUInt32:
    case DType::kUInt64:
      return kUInt64Data;
    default:
      return kInt32Data;
  }
}

// The list may be packed or not, and in any number of fields.
void read_list(const Blob& proto, DType dtype, int64_t count, const PieceHandler& handle) {
  const Field list = list_for(dtype);
  const int64_t size = info(dtype).size;
  std::string buffer;
  int64_t first = 0;
  const auto flush = [&] {
    const int64_t whole = std::ssize(buffer) / size;
    if (whole > count - first) throw Error("it lists more values than its shape holds");
    first += hand_over(buffer, dtype, first, handle);
    buffer.erase(0, whole * size);
  };
  const auto append = [&](auto number) {
    buffer.append(reinterpret_cast<const char*>(&number), std::min<size_t>(sizeof number, size));
    if (std::ssize(buffer) >= kCopiedPieceBytes) flush();
  };
  BlobReader reader(proto);
  wire::read(reader.take(proto.size), [&](uint32_t label, wire::Reader& in) {
    if (label == wire::fixed32(list)) append(in.get_fixed32());
    if (label == wire::fixed64(list)) append(in.get_fixed64());
    if (label == wire::varint(list)) append(in.get_uint64());
    if (label != wire::bytes(list)) return;
    if (list == kFloatData) {
      for (const uint32_t bits : in.get_packed_fixed32()) append(bits);
    } else if (list == kDoubleData) {
      for (const uint64_t bits : in.get_packed_fixed64()) append(bits);
    } else {
      for (const uint64_t number : in.get_packed_uint64()) append(number);
    }
  });
  flush();
  if (first != count) throw Error(fmt::format("it lists {} values, but its shape needs {}", first, count));
}

class ModelLister {
 public:
  explicit ModelLister(Listing& out) : out_(out) {}

  void list_graph(std::string_view graph, int depth) {
    if (depth > kMaxGraphDepth)
      throw Error(fmt::format("its subgraphs are nested past the limit of {}", kMaxGraphDepth));
    for_each(graph, onnx::kGraphInitializers,
             [&](std::string_view tensor) { add(payload_of(tensor, kName), tensor, false); });
    for_each(graph, onnx::kGraphSparseInitializers, [&](std::string_view sparse) {
      const std::string_view values = payload_of(sparse, 1);
      add(payload_of(values, kName), values, false);
    });
    for_each(graph, 1, [&](std::string_view node) { list_node(node, depth); });
  }

  void list_node(std::string_view node, int depth) {
    const bool is_constant = payload_of(node, 4) == "Constant";
    const std::string_view output = payload_of(node, 2);
    for_each(node, onnx::kNodeAttributes, [&](std::string_view attribute) {
      if (is_constant) for_each(attribute, 5, [&](std::string_view tensor) { add(output, tensor, true); });
      for (const uint32_t field : {onnx::kAttributeGraph, onnx::kAttributeGraphs})
        for_each(attribute, field, [&](std::string_view graph) { list_graph(graph, depth + 1); });
    });
  }

 private:
  void add(std::string_view key, std::string_view tensor, bool is_constant) {
    out_.naming(key, [&] {
      const int64_t code = number_of(tensor, kDataType).value_or(0);
      const ElementType type = type_of(code);
      if (code == kStringType) return;
      if (type.dtype == DType::kUnknown) return out_.fail_type(key, fmt::format("{} of ONNX", code));
      Shape shape;
      wire::read(tensor, [&](uint32_t label, wire::Reader& in) {
        if (label == wire::varint(kDims)) add_axis(shape, in.get_int64());
        if (label != wire::bytes(kDims)) return;
        for (const int64_t extent : in.get_packed_int64()) add_axis(shape, extent);
      });
      const int64_t count = checked_count(shape);
      // Other constants are the program's own shapes, bounds and fill values, which may well be infinite.
      if (is_constant && (count < 2 || !is_inexact(type.dtype))) return;
      const bool is_one_an_entry = type.packed_bits == 6 && !payload_of(tensor, kInt32Data).empty();
      if (type.packed_bits > 0 && !is_one_an_entry) shape = {(count * type.packed_bits + 7) / 8};
      StoredTensor* added = add_values(key, tensor, type.dtype, shape);
      if (added == nullptr) return;
      added->is_in_graph = true;
      if (type.packed_bits > 0) added->type = packed_type(type.packed_name);
    });
  }

  StoredTensor* add_values(std::string_view key, std::string_view tensor, DType dtype, const Shape& shape) {
    const int64_t count = element_count(shape);
    const auto size = static_cast<uint64_t>(count * info(dtype).size);
    std::optional<Blob> blob;
    if (number_of(tensor, kDataLocation) == 1) {
      blob = external_data(tensor, size);
      if (!blob) return nullptr;
    } else if (const std::string_view raw = payload_of(tensor, kRawData); !raw.empty()) {
      blob = out_.blob_of(raw);
    } else if (const Field list = list_for(dtype);
               (list == kFloatData || list == kDoubleData) && payload_of(tensor, list).size() == size) {
      blob = out_.blob_of(payload_of(tensor, list));  // packed floats are as good as raw
    } else {
      const Blob proto = out_.blob_of(tensor);
      if (static_cast<uint64_t>(count) > proto.size)
        throw Error("it holds fewer values than its shape needs");
      return &out_.add({.key = std::string(key),
                        .dtype = dtype,
                        .shape = shape,
                        .bytes = static_cast<int64_t>(size),
                        .read = [=](const PieceHandler& handle) { read_list(proto, dtype, count, handle); }});
    }
    if (blob->size != size)
      throw Error(fmt::format("its shape and dtype need {} bytes, but it has {}", size, blob->size));
    // Equal initializers may share their external data.
    if (ranges_.emplace(blob->source.get(), blob->offset, blob->size).second) out_.reserve(key, *blob);
    return &out_.add(key, {*blob, 0, dtype, shape});
  }

  std::optional<Blob> external_data(std::string_view tensor, uint64_t size) {
    std::string_view location;
    uint64_t offset = 0;
    for_each(tensor, kExternalData, [&](std::string_view pair) {
      const std::string_view name = payload_of(pair, 1);
      const std::string_view text = payload_of(pair, 2);
      if (name == "location") location = text;
      if (name != "offset" && name != "length") return;
      if (std::from_chars(text.begin(), text.end(), name == "offset" ? offset : size).ec != std::errc())
        throw Error(fmt::format("its external data's {} is out of range", name));
    });
    if (!paths_.contains(location)) paths_[location] = data_path(location);
    const std::optional<Blob> file = out_.data_file(paths_[location]);
    if (!file) return std::nullopt;
    return part_of(*file, offset, size);
  }

  // Any bytes would pass as this data, so even a link may only lead to where a snapshot keeps its files.
  [[nodiscard]] fs::path data_path(std::string_view location) const {
    fs::path path = path_beside(out_.path(), location);
    bool is_allowed = is_within(path, out_.path().parent_path() / ".") ||
                      is_within(path, fs::weakly_canonical(fs::absolute(out_.path())).parent_path());
    fs::path above;
    for (const fs::path& part : fs::absolute(out_.path())) {
      // The blobs of one model, and those that a whole cache shares.
      if (part == "snapshots")
        is_allowed = is_allowed || is_within(path, above / "blobs") || is_within(path, above / "../blobs");
      above /= part;
    }
    if (!is_allowed) throw Error(fmt::format("the link {} leads outside its folder", excerpt(location)));
    return path;
  }

  Listing& out_;
  std::map<std::string_view, fs::path> paths_;
  std::set<std::tuple<const Source*, uint64_t, uint64_t>> ranges_;
};

}  // namespace

bool is_onnx(std::string_view bytes) try {
  // It starts with its IR version.
  return bytes.starts_with('\x08') && !payload_of(bytes, onnx::kModelGraph).empty() &&
         !payload_of(bytes, kModelOpsets).empty();
} catch (const Error&) {
  return false;
}

void list_onnx(Listing& out) {
  if (!is_onnx(out.bytes())) throw Error("not an ONNX model, or one that is cut short (truncated)");
  ModelLister lister(out);
  lister.list_graph(payload_of(out.bytes(), onnx::kModelGraph), 0);
  for_each(out.bytes(), onnx::kModelFunctions, [&](std::string_view function) {
    for_each(function, 7, [&](std::string_view node) { lister.list_node(node, 0); });
  });
}

}  // namespace whynan::weights
