#include <fmt/core.h>

#include <unordered_map>
#include <unordered_set>

#include "whynan/formats/weights/parsers.h"
#include "whynan/formats/weights/pickle.h"

namespace whynan::weights {
namespace {

using pickle::Object;
using pickle::Value;

constexpr uint64_t kMaxInflatedPickleBytes = uint64_t{256} << 20U;
constexpr int kMaxDepth = 1000;
constexpr size_t kMaxKeyPartBytes = 1024;
// A container under several keys is listed under each, up to this many: a few bytes could ask for 2^100.
constexpr int kMaxVisits = 8;
// Views may repeat a storage's bytes, as tied and expanded weights do, but not without end.
constexpr double kMaxRereads = 256;
constexpr double kFreeRereadBytes = 1U << 30U;
constexpr int64_t kMaxExpandedBytes = int64_t{16} << 20U;

// From `torch.FloatStorage` or `torch.float8_e5m2`.
struct StorageType {
  DType dtype = DType::kUnknown;
  bool is_packed = false;
};
StorageType type_named(std::string_view name) {
  using enum DType;
  constexpr std::array<std::pair<std::string_view, DType>, 18> kStorages = {{
      {"Double", kFloat64},
      {"Float", kFloat32},
      {"Half", kFloat16},
      {"BFloat16", kBFloat16},
      {"Long", kInt64},
      {"Int", kInt32},
      {"Short", kInt16},
      {"Char", kInt8},
      {"Byte", kUInt8},
      {"Untyped", kUInt8},
      {"Bool", kBool},
      {"ComplexFloat", kComplex64},
      {"ComplexDouble", kComplex128},
      {"QInt8", kInt8},
      {"QUInt8", kUInt8},
      {"QInt32", kInt32},
      {"QUInt4x2", kUInt8},
      {"QUInt2x4", kUInt8},
  }};
  constexpr std::string_view kSuffix = "Storage";
  if (name == "float4_e2m1fn_x2" || name == "bits8" || name == "bits4x2") return {kUInt8, true};
  if (!name.ends_with(kSuffix)) return {dtype_named(name).value_or(kUnknown)};
  name.remove_suffix(kSuffix.size());
  for (const auto& [known, dtype] : kStorages) {
    if (name == known) return {dtype, name.find('x') != std::string_view::npos && dtype == kUInt8};
  }
  return {};
}

int64_t integer_of(Value value, std::string_view what) {
  if (value.kind != Value::kInteger) throw Error(fmt::format("its {} overflows, or is no integer", what));
  return value.integer;
}

Shape integers_of(Value list, std::string_view what) {
  if (list.callee().name() == "Size") list = list.arguments()[0];
  if (list.object() == nullptr || list.items().size() > kMaxRank)
    throw Error(fmt::format("its {} is no tuple of up to {} integers", what, kMaxRank));
  Shape numbers;
  for (const Value item : list.items()) numbers.push_back(integer_of(item, what));
  return numbers;
}

int64_t in_bytes(int64_t elements, DType dtype) {
  int64_t bytes = 0;
  if (elements < 0 || __builtin_mul_overflow(elements, info(dtype).size, &bytes))
    throw Error("its offset or strides are negative or overflow");
  return bytes;
}

// Protocol 2 has no bytes, so Python writes a call that encodes a text as Latin-1.
std::string bytes_of(Value value) {
  if (value.callee().name() != "encode") return std::string(value.text());
  const std::string_view utf8 = value.arguments()[0].text();
  std::string bytes;
  for (size_t at = 0; at < utf8.size(); ++at) {
    const auto lead = static_cast<uint8_t>(utf8[at]);
    const bool is_pair = lead >= 0x80 && at + 1 < utf8.size();
    bytes += static_cast<char>(is_pair ? (lead << 6U) | (static_cast<uint8_t>(utf8[++at]) & 0x3FU) : lead);
  }
  return bytes;
}

// Finds the tensors among a pickle's objects, and names each by the path to it.
class TensorFinder {
 public:
  TensorFinder(const ZipEntries& entries, std::string_view folder, Listing& out) : out_(out) {
    for (const ZipEntry& entry : entries) {
      if (!entry.name.starts_with(folder)) continue;
      members_[std::string_view(entry.name).substr(folder.size())] = &entry.blob;
      budget_ +=
          static_cast<double>(entry.blob.size) + kMaxRereads * static_cast<double>(entry.blob.stored_size());
    }
    if (const Blob* order = member("byteorder"))
      is_big_endian_ = order->size == 3 && BlobReader(*order).take(3) == "big";
  }

  // The pickle is NAME.pkl, and its storages are in the folder NAME.
  void find_in(const std::string& name, std::string_view key) {
    const Blob* found = member(name + ".pkl");
    if (found == nullptr) return;
    if (found->deflated_size && found->size > kMaxInflatedPickleBytes)
      throw Error(
          fmt::format("its pickle inflates past the limit of {} MiB", kMaxInflatedPickleBytes >> 20U));
    BlobReader reader(*found);
    const pickle::Pickle pickle = pickle::read(reader.take(found->size));
    storages_ = name + "/";
    key_ = key;
    decoded_.clear();
    visit(pickle.root, 0);
    for (const Object& object : pickle.objects) {
      if (object.kind != Object::kPersistent || object.arguments[0].text() != "storage") continue;
      if (const std::string id = excerpt(object.arguments[2].text()); reached_.insert(id).second)
        out_.skip("", fmt::format("no key leads to its storage {}{}", storages_, id));
    }
    reached_.clear();
  }

 private:
  [[nodiscard]] const Blob* member(std::string_view name) const {
    const auto found = members_.find(name);
    return found == members_.end() ? nullptr : found->second;
  }

  void visit(Value value, int depth) {
    Object* object = value.object();
    if (object == nullptr || object->kind == Object::kGlobal || object->is_being_visited) return;
    if (depth > kMaxDepth)
      throw Error(fmt::format("its pickle is nested past the limit of {} levels", kMaxDepth));
    object->is_being_visited = true;
    if (object->kind == Object::kPersistent) {
      out_.naming(key_, [&] { add_view(value, {}, {}); });
    } else if (!visit_tensor(value.callee(), value.arguments(), depth) && object->visits < kMaxVisits) {
      ++object->visits;
      if (!visit_numpy(value)) visit_parts(*object, depth + 1);
    }
    object->is_being_visited = false;
  }

  void visit_under(std::string_view part, Value value, int depth) {
    if (value.object() == nullptr) return;
    const size_t before = key_.size();
    // Without these, a whole module's keys are those of its state_dict.
    if (part != "_modules" && part != "_parameters" && part != "_buffers")
      key_.append(before == 0 ? "" : ".").append(part.substr(0, kMaxKeyPartBytes));
    visit(value, depth);
    key_.resize(before);
  }

  void visit_parts(const Object& object, int depth) {
    const size_t step = object.is_mapping ? 2 : 1;
    for (size_t index = 0; index + step <= object.items.size(); index += step) {
      const Value item = object.items[index + step - 1];
      if (item.object() == nullptr) continue;
      const Value key = object.is_mapping ? object.items[index] : Value();
      if (!key.text().empty()) {
        visit_under(key.text(), item, depth);
      } else {
        const auto position = static_cast<int64_t>(index / step);
        visit_under(std::to_string(key.kind == Value::kInteger ? key.integer : position), item, depth);
      }
    }
    visit(object.arguments, depth);
    // A class with __slots__ has a pair of dicts, or None and a dict.
    const Value state = object.state;
    const auto is_dict = [](Value value) { return value.object() != nullptr && value.pointer->is_mapping; };
    if (!is_dict(state) && state.items().size() == 2 && state[0].kind == Value::kNone && is_dict(state[1])) {
      visit(state[1], depth);
    } else {
      visit(state, depth);
    }
  }

  // Returns whether the call is one of those with which torch rebuilds a tensor.
  bool visit_tensor(Value callee, Value arguments, int depth) {
    const std::string_view name = callee.name();
    if (!callee.module().starts_with("torch") || !name.starts_with("_rebuild_")) return false;
    if (++rebuilds_ > 8 * kMaxTensors) throw_too_many();
    if (name.starts_with("_rebuild_tensor") || name == "_rebuild_qtensor") {
      out_.naming(key_,
                  [&] { add_view(arguments[0], arguments, name.ends_with("_v3") ? arguments[6] : Value()); });
      if (name == "_rebuild_qtensor") {
        visit_under("scales", arguments[4][1], depth + 1);
        visit_under("zero_points", arguments[4][2], depth + 1);
      }
    } else if (name.starts_with("_rebuild_parameter") || name.starts_with("_rebuild_device_tensor")) {
      visit(arguments[0], depth + 1);
      if (name.ends_with("_with_state")) visit(arguments[3], depth + 1);
    } else if (name.starts_with("_rebuild_from_type")) {  // a subclass, and its attributes
      if (arguments[0].name().starts_with("_rebuild_from_type") ||
          !visit_tensor(arguments[0], arguments[2], depth + 1))
        visit(arguments[2], depth + 1);
      visit(arguments[3], depth + 1);
    } else if (name == "_rebuild_sparse_tensor") {
      const bool is_coo = arguments[0].arguments()[0].text() == "torch.sparse_coo";
      visit_under("values", arguments[1][is_coo ? 1 : 2], depth + 1);
      visit_under("indices", arguments[1][is_coo ? 0 : 1], depth + 1);
      if (!is_coo) visit_under("compressed_indices", arguments[1][0], depth + 1);
    } else if (name == "_rebuild_meta_tensor_no_storage") {
      out_.skip(key_, "it is on the meta device, and has no values");
    } else {
      return false;
    }
    return true;
  }

  // `layout` is (storage, offset, shape, strides), or nothing for a bare storage.
  void add_view(Value storage, Value layout, Value own_type) {
    const Value id = storage.arguments();  // ("storage", its class, its key, its device, its length)
    if (storage.object() == nullptr || storage.pointer->kind != Object::kPersistent ||
        id[0].text() != "storage")
      return out_.skip(key_, "its values are not in a storage of the archive");
    reached_.insert(excerpt(id[2].text()));
    const std::string_view type_name = (own_type.object() != nullptr ? own_type : id[1]).name();
    const StorageType type = type_named(type_name);
    if (type.dtype == DType::kUnknown) return out_.fail_type(key_, type_name);
    const std::string name = storages_ + excerpt(id[2].text());
    const Blob* blob = member(name);
    if (blob == nullptr) throw Error(fmt::format("its storage {} is missing from the archive", name));

    Array array{*blob,         0, type.dtype, {static_cast<int64_t>(blob->size) / info(type.dtype).size}, {},
                is_big_endian_};
    array.blob.check = Blob::kNone;  // torch.save may leave it out, and torch.load ignores it
    const bool is_whole = layout.object() == nullptr || (type.is_packed && own_type.object() == nullptr);
    if (!is_whole) lay_out(layout, array);
    StoredTensor& tensor = add(std::move(array));
    if (type.is_packed) tensor.type = packed_type(type_name);
  }

  static void lay_out(Value layout, Array& array) {
    array.start = in_bytes(integer_of(layout[1], "offset"), array.dtype);
    array.shape = integers_of(layout[2], "shape");
    array.strides = integers_of(layout[3], "stride");
    if (array.strides.size() != array.shape.size()) throw Error("its shape and its strides differ in length");
    for (int64_t& stride : array.strides) stride = in_bytes(stride, array.dtype);
    if (checked_count(array.shape) * info(array.dtype).size <= kMaxExpandedBytes) return;
    for (size_t axis = 0; axis < array.shape.size(); ++axis) {
      if (array.strides[axis] == 0) array.shape[axis] = 1;
    }
  }

  StoredTensor& add(Array array) {
    // A compressed storage is inflated from its start for each view.
    const double inflated = array.blob.deflated_size ? static_cast<double>(array.start + span_of(array)) : 0;
    const double cost =
        std::max(inflated, static_cast<double>(checked_count(array.shape) * info(array.dtype).size));
    StoredTensor& tensor = out_.add(key_, std::move(array));
    budget_ -= cost;
    if (budget_ < 0)
      throw Error(fmt::format("views repeat the file's data past the limit of {} times", kMaxRereads));
    return tensor;
  }

  // Returns whether it is a NumPy array of numbers. Those lie in the pickle itself.
  bool visit_numpy(Value value) {
    if (!value.callee().module().starts_with("numpy")) return false;
    const std::string_view name = value.callee().name();
    const Value state = value.state();
    const Value arguments = value.arguments();
    if (name == "_frombuffer")
      return add_numpy(arguments[0], arguments[1], arguments[2], arguments[3].text() == "F");
    const bool is_fortran = state[3].kind == Value::kInteger && state[3].integer != 0;
    return name == "_reconstruct" && add_numpy(state[4], state[2], state[1], is_fortran);
  }

  bool add_numpy(Value data, Value dtype, Value shape, bool is_fortran) {
    const std::string code = excerpt(dtype.state()[1].text()) + excerpt(dtype.arguments()[0].text());
    const NumpyType type = numpy_type(code);
    if (type.is_opaque || type.holds_no_numbers) return false;
    if (type.dtype == DType::kUnknown) {
      out_.skip(key_, fmt::format("a NumPy array of dtype {} is not read", code));
      return true;
    }
    const Value stored = data.object() != nullptr ? data.arguments()[0] : data;
    SourcePtr& source = decoded_[stored.text().data()];
    if (!source) source = std::make_shared<Source>(Source{out_.path(), bytes_of(data)});
    out_.naming(key_, [&] {
      Array array{{source, 0, OpenSource(*source).bytes().size()},
                  0,
                  type.dtype,
                  integers_of(shape, "shape"),
                  {},
                  type.is_big_endian};
      checked_count(array.shape);
      if (is_fortran) array.strides = fortran_strides(array.shape, array.dtype);
      add(std::move(array));
    });
    return true;
  }

  Listing& out_;
  std::unordered_map<std::string_view, const Blob*> members_;
  std::unordered_map<const char*, SourcePtr> decoded_;  // by where the bytes lie in the pickle
  std::unordered_set<std::string> reached_;             // storages, by their keys
  bool is_big_endian_ = false;
  double budget_ = kFreeRereadBytes;
  size_t rebuilds_ = 0;
  std::string storages_;
  std::string key_;
};

// All members are in one folder, which has the name that the file was first saved under.
std::optional<std::string_view> folder_of(const ZipEntries& entries) {
  for (const ZipEntry& entry : entries) {
    const std::string_view folder = std::string_view(entry.name).substr(0, entry.name.find('/') + 1);
    if (std::string_view(entry.name).substr(folder.size()) == "data.pkl") return folder;
  }
  return std::nullopt;
}

}  // namespace

bool is_torch_archive(const ZipEntries& entries) { return folder_of(entries).has_value(); }

void list_torch(const ZipEntries& entries, Listing& out) {
  TensorFinder finder(entries, folder_of(entries).value_or(""), out);
  finder.find_in("data", "");
  finder.find_in("constants", "constants");  // of TorchScript
}

}  // namespace whynan::weights
