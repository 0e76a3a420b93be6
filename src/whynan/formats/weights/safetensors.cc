#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include <unordered_set>

#include "whynan/formats/weights/parsers.h"

namespace whynan::weights {
namespace {

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the limit of the safetensors library
constexpr size_t kMaxJsonDepth = 32;

// Follows a JSON object without building it, so that memory does not grow with what is of no interest.
class JsonWalker : public nlohmann::json_sax<nlohmann::json> {
 public:
  void walk(std::string_view text) {
    if (text.size() > kMaxHeaderBytes)
      throw Error(fmt::format("its JSON is past the limit of {} bytes", kMaxHeaderBytes));
    nlohmann::json::sax_parse(text, static_cast<json_sax*>(this));
  }

 protected:
  virtual void on_key() {}
  virtual void on_text(std::string& text) = 0;
  virtual void on_count(std::optional<uint64_t> /*count*/) {}  // nothing for any other scalar

  std::vector<std::string> path_;  // the key at each level; empty in an array

 private:
  bool scalar(std::optional<uint64_t> count = {}) {
    on_count(count);
    return true;
  }
  bool enter() {
    if (path_.size() == kMaxJsonDepth)
      throw Error(fmt::format("its JSON is nested past the limit of {} levels", kMaxJsonDepth));
    path_.emplace_back();
    return true;
  }
  bool leave() {
    path_.pop_back();
    return true;
  }

  bool null() final { return scalar(); }
  bool boolean(bool) final { return scalar(); }
  bool number_integer(number_integer_t) final { return scalar(); }
  bool number_unsigned(number_unsigned_t count) final { return scalar(count); }
  bool number_float(number_float_t, const string_t&) final { return scalar(); }
  bool binary(binary_t&) final { return scalar(); }
  bool string(string_t& text) final {
    on_text(text);
    return true;
  }
  bool key(string_t& text) final {
    path_.back() = text;
    on_key();
    return true;
  }
  bool start_object(size_t) final { return enter(); }
  bool start_array(size_t) final { return enter(); }
  bool end_object() final { return leave(); }
  bool end_array() final { return leave(); }
  bool parse_error(size_t position, const std::string&, const nlohmann::json::exception&) final {
    throw Error(fmt::format("its header is not valid JSON, at byte {}", position));
  }
};

struct Entry {
  std::string key;
  std::string type;
  bool has_shape = false;
  Shape shape;
  Shape offsets;
};

class HeaderWalker : public JsonWalker {
 public:
  std::vector<Entry> entries;

 private:
  [[nodiscard]] bool is_in_tensor() const { return !entries.empty() && path_[0] != "__metadata__"; }

  void on_key() override {
    if (path_.size() == 2 && is_in_tensor() && path_[1] == "shape") entries.back().has_shape = true;
    if (path_.size() != 1 || path_[0] == "__metadata__") return;
    if (entries.size() == kMaxTensors) throw_too_many();
    entries.push_back({path_[0]});
  }
  void on_text(std::string& text) override {
    if (path_.size() == 2 && is_in_tensor() && path_[1] == "dtype") entries.back().type = text;
    on_count({});
  }
  void on_count(std::optional<uint64_t> count) override {
    if (path_.size() < 2 || !is_in_tensor() || (path_[1] != "shape" && path_[1] != "data_offsets")) return;
    if (path_.size() != 3 || !count || *count > INT64_MAX)
      throw Error(
          about(path_[0], fmt::format("its {} is negative, overflows or is no list of integers", path_[1])));
    Shape& list = path_[1] == "shape" ? entries.back().shape : entries.back().offsets;
    if (list.size() <= kMaxRank) list.push_back(static_cast<int64_t>(*count));
  }
};

class IndexWalker : public JsonWalker {
 public:
  std::map<std::string, std::vector<std::string>> keys_by_shard;

 private:
  void on_text(std::string& text) override {
    if (path_.size() != 2 || path_[0] != "weight_map") return;
    if (++count_ > kMaxTensors) throw_too_many();
    keys_by_shard[text].push_back(path_[1]);
  }

  size_t count_ = 0;
};

struct Type {
  std::string_view code;
  DType dtype;
  int packed_bits = 0;
};
using enum DType;
constexpr std::array<Type, 22> kTypes = {{
    {"F64", kFloat64},
    {"F32", kFloat32},
    {"F16", kFloat16},
    {"BF16", kBFloat16},
    {"F8_E4M3", kFloat8E4M3FN},
    {"F8_E5M2", kFloat8E5M2},
    {"F8_E8M0", kFloat8E8M0FNU},
    {"F8_E4M3FNUZ", kFloat8E4M3FNUZ},
    {"F8_E5M2FNUZ", kFloat8E5M2FNUZ},
    {"C64", kComplex64},
    {"I8", kInt8},
    {"I16", kInt16},
    {"I32", kInt32},
    {"I64", kInt64},
    {"U8", kUInt8},
    {"U16", kUInt16},
    {"U32", kUInt32},
    {"U64", kUInt64},
    {"BOOL", kBool},
    {"F4", kUInt8, 4},
    {"F6_E2M3", kUInt8, 6},
    {"F6_E3M2", kUInt8, 6},
}};

// Returns the bytes that it takes.
uint64_t add_entry(const Entry& entry, const Blob& data, Listing& out) {
  if (entry.type.empty() || !entry.has_shape || entry.offsets.size() != 2)
    throw Error("its header lacks a dtype, a shape or two data_offsets");
  const int64_t count = checked_count(entry.shape);
  const int64_t size = entry.offsets[1] - entry.offsets[0];
  if (size < 0) throw Error("its data_offsets end before they begin");
  const Blob blob = part_of(data, entry.offsets[0], size);
  out.reserve(entry.key, blob);
  const auto* type = std::ranges::find(kTypes, entry.type, &Type::code);
  if (type == kTypes.end()) {
    out.fail_type(entry.key, entry.type);
    return size;
  }
  const bool is_packed = type->packed_bits > 0;
  const int64_t needed = is_packed ? count * type->packed_bits / 8 : count * info(type->dtype).size;
  if (needed != size)
    throw Error(fmt::format("its shape and dtype need {} bytes, but its data_offsets span {}", needed, size));
  StoredTensor& tensor = out.add(entry.key, {blob, 0, type->dtype, is_packed ? Shape{size} : entry.shape});
  if (is_packed) tensor.type = packed_type(type->code);
  return size;
}

}  // namespace

void list_safetensors(Listing& out) {
  Cursor in(out.bytes());
  const auto header_size = in.number<uint64_t>();
  if (!in.rest().empty() && !in.rest().starts_with('{'))
    throw Error("not a safetensors file: no JSON header follows its first 8 bytes");
  if (header_size > kMaxHeaderBytes)
    throw Error(fmt::format("its header of {} bytes is past the limit of {}", header_size, kMaxHeaderBytes));
  HeaderWalker header;
  header.walk(in.take(header_size));
  const Blob data = out.blob_of(in.rest());
  std::unordered_set<std::string_view> keys;
  uint64_t used = 0;
  for (const Entry& entry : header.entries) {
    out.naming(entry.key, [&] {
      if (!keys.insert(entry.key).second) throw Error("the header lists it twice");
      used += add_entry(entry, data, out);
    });
  }
  if (used < data.size)
    out.fail("", fmt::format("{} bytes belong to no tensor, which the format forbids", data.size - used));
}

std::map<std::string, std::vector<std::string>> read_shard_index(std::string_view json) {
  IndexWalker index;
  index.walk(json);
  return std::move(index.keys_by_shard);
}

}  // namespace whynan::weights
