#include "whynan/formats/tfdbg/v1_dump.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>

#include "whynan/base/file.h"

namespace whynan::tfdbg {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

constexpr std::string_view kDevicePrefix = "_tfdbg_device_";
constexpr std::string_view kGraphPrefix = "_tfdbg_graph_";
constexpr std::string_view kMetadataPrefix = "_tfdbg_core_metadata_";
constexpr std::string_view kLossesName = "_tfdbg_losses";

std::string text_of(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

// MurmurHash64A, with the seed that TensorFlow gives it.
uint64_t graph_hash(std::string_view bytes) {
  constexpr uint64_t kFactor = 0xc6a4a7935bd1e995;
  const auto spread = [](uint64_t word) { return word ^ (word >> 47U); };
  uint64_t hash = 0xDECAFCAFFE ^ (bytes.size() * kFactor);
  for (size_t at = 0; at < bytes.size(); at += 8) {
    uint64_t word = 0;
    const size_t length = std::min<size_t>(8, bytes.size() - at);
    std::memcpy(&word, bytes.data() + at, length);
    hash = (hash ^ (length == 8 ? spread(word * kFactor) * kFactor : word)) * kFactor;
  }
  return spread(spread(hash) * kFactor);
}

fs::path device_folder(const fs::path& root, std::string_view device) {
  std::string name = std::string(kDevicePrefix).append(device);
  std::replace(name.begin(), name.end(), '/', ',');
  std::replace(name.begin(), name.end(), ':', '_');
  if (name.find('\0') != std::string::npos) throw std::invalid_argument("a device's name holds a NUL");
  return root / name;
}

// Only the last underscore of a part was a colon, except in "device:TYPE:number", whose type may have its
// own.
std::string device_of(std::string_view folder) {
  std::string device;
  folder.remove_prefix(kDevicePrefix.size());
  for (size_t start = 0; start <= folder.size();) {
    const size_t end = std::min(folder.find(',', start), folder.size());
    std::string part(folder.substr(start, end - start));
    if (part.starts_with("device_"))
      std::replace(part.begin() + static_cast<ptrdiff_t>(part.rfind('_')), part.end(), '_', ':');
    if (const size_t first = part.find('_'); first != std::string::npos) part[first] = ':';
    device += (start == 0 ? "" : "/") + part;
    start = end + 1;
  }
  return device;
}

fs::path write_unique(const fs::path& wanted, std::initializer_list<std::string_view> parts) {
  make_folders(wanted.parent_path());
  fs::path path = wanted;
  for (int taken = 1; !write_new_file(path, parts); ++taken)
    path = fmt::format("{}-{}", wanted.string(), taken);
  return path;
}

// Takes "_number" off the end of `name`; a time may have "-repeat" after it.
std::optional<int64_t> take_number(std::string_view& name) {
  const size_t start = name.rfind('_');
  int64_t number = 0;
  const char* end = name.data() + name.size();
  if (start == std::string_view::npos) return std::nullopt;
  const auto [stop, error] = std::from_chars(name.data() + start + 1, end, number);
  name = name.substr(0, start);
  return error == std::errc() && number >= 0 && (stop == end || *stop == '-') ? std::optional(number)
                                                                              : std::nullopt;
}

std::optional<DumpedTensor> tensor_named(const std::string& device, std::string_view name) {
  const std::optional<int64_t> time = take_number(name);
  const size_t op = name.rfind('_');
  if (!time || op == std::string_view::npos) return std::nullopt;
  std::string_view node = name.substr(0, op);
  const std::optional<int64_t> slot = take_number(node);
  if (!slot || *slot > INT32_MAX) return std::nullopt;
  return DumpedTensor{{device, std::string(node), static_cast<int>(*slot), std::string(name.substr(op + 1))},
                      *time};
}

void read_event(const fs::path& path, const std::function<void(tf::Event&)>& use) {
  const MappedFile file(path);
  try {
    tf::Event event = tf::decode_event(file.bytes());
    use(event);
  } catch (const Error& error) {
    throw Error(fmt::format("{} from byte 0: {}", path.string(), error.what()));
  }
}

// `name` is the file's path below its device's folder, or below the root if `device` is null.
void add_file(V1Dump& dump, const fs::path& file, const std::string* device, const std::string& name) try {
  std::string_view stem = name;
  const int64_t time = take_number(stem).value_or(0);
  if (device == nullptr) {
    read_event(
        file, [&](const tf::Event& event) { dump.runs.push_back(decode_metadata(event.log_message, time)); });
  } else if (name.starts_with(kGraphPrefix)) {
    read_event(file, [&](tf::Event& event) {
      dump.graphs.push_back({*device, time, std::move(event.graph_def), file});
    });
  } else if (std::optional<DumpedTensor> tensor = tensor_named(*device, name)) {
    tensor->file = file;
    dump.tensors.push_back(std::move(*tensor));
  }  // any other file, such as a file manager's own, is not part of the dump
} catch (const Error& error) {
  dump.damage.push_back({error.what()});
}

}  // namespace

std::string WatchKey::text() const { return fmt::format("{}:{}:{}", node, slot, debug_op); }

tf::EncodedTensor tensor_event(const WatchKey& key, const tf::Tensor& tensor, int64_t time,
                               std::string& scratch) {
  const Json content = {
      {"device", key.device}, {"outputSlot", key.slot}, {"numChunks", 1}, {"chunkIndex", 0}};
  return tf::encode_tensor_event(static_cast<double>(time),
                                 {key.node, key.text(), "debugger", text_of(content)}, tensor, scratch);
}

fs::path dump_tensor(const fs::path& root, const WatchKey& key, const tf::Tensor& tensor, int64_t time) {
  const std::string name = fmt::format("{}_{}_{}_{}", key.node, key.slot, key.debug_op, time);
  const fs::path below(name);
  if (below.is_absolute() || std::find(below.begin(), below.end(), "..") != below.end() ||
      name.find('\0') != std::string::npos) {
    throw std::invalid_argument(
        fmt::format("the node name \"{}\" would lead its dump out of {}", key.node, root.string()));
  }
  std::string scratch;
  const tf::EncodedTensor event = tensor_event(key, tensor, time, scratch);
  return write_unique(device_folder(root, key.device) / below, {event.head, event.content});
}

fs::path dump_graph(const fs::path& root, std::string_view device, std::string graph_def, int64_t time) {
  const std::string name = fmt::format("{}hash{}_{}", kGraphPrefix, graph_hash(graph_def), time);
  const tf::Event event{.wall_time = static_cast<double>(time), .graph_def = std::move(graph_def)};
  return write_unique(device_folder(root, device) / name, {tf::encode(event)});
}

CoreMetadata decode_metadata(const std::string& text, int64_t time) try {
  // An ordered object copies its values as it grows, which overflows the stack on deep nesting.
  const auto json = nlohmann::json::parse(text);
  const auto names = [&](const char* key) { return json.value(key, std::vector<std::string>{}); };
  const auto integer = [&](const char* key, int64_t absent) {
    if (json.contains(key) && !json[key].is_number_integer())
      throw Error(fmt::format("the run's {} is not an integer", key));
    return json.value(key, absent);
  };
  return {integer("global_step", -1),
          integer("session_run_index", 0),
          integer("executor_step_index", 0),
          names("input_names"),
          names("output_names"),
          names("target_nodes"),
          time,
          json.value("grpc_path", ""),
          json.value("client_id", "")};
} catch (const Json::exception&) {
  throw Error("the run's metadata is not the JSON that it should be");
}

std::string metadata_event(const CoreMetadata& metadata) {
  Json json = {{"global_step", metadata.global_step},
               {"session_run_index", metadata.session_run_index},
               {"executor_step_index", metadata.executor_step_index},
               {"input_names", metadata.input_names},
               {"output_names", metadata.output_names},
               {"target_nodes", metadata.target_nodes}};
  if (!metadata.grpc_path.empty() || !metadata.client_id.empty()) json["grpc_path"] = metadata.grpc_path;
  if (!metadata.client_id.empty()) json["client_id"] = metadata.client_id;
  return tf::encode(tf::Event{.wall_time = static_cast<double>(metadata.time), .log_message = text_of(json)});
}

fs::path dump_core_metadata(const fs::path& root, const CoreMetadata& metadata) {
  return write_unique(
      root / fmt::format("{}sessionrun{:014}_{}", kMetadataPrefix, metadata.session_run_index, metadata.time),
      {metadata_event(metadata)});
}

void dump_loss(const fs::path& root, std::string_view what) {
  make_folders(root);
  append_or_throw(root / kLossesName, {what, "\n"});
}

fs::path client_folder(const fs::path& root, int64_t client) {
  return client == 0 ? root : root / fmt::format("client-{}", client);
}

void DumpedTensor::read(const std::function<void(const tf::Tensor&)>& use) const {
  read_event(file, [&](const tf::Event& event) {
    const std::vector<tf::SummaryValue> values = tf::decode_summary(event.summary);
    if (values.empty() || !values[0].tensor) throw Error("it holds no tensor");
    use(*values[0].tensor);
  });
}

bool is_v1_dump(const fs::path& root) {
  std::error_code error;
  const fs::directory_iterator entries(root, error);
  return std::any_of(begin(entries), end(entries), [](const fs::directory_entry& entry) {
    const std::string name = entry.path().filename();
    return name.starts_with(kDevicePrefix) || name.starts_with(kMetadataPrefix) || name == kLossesName;
  });
}

V1Dump read_v1_dump(const fs::path& root) {
  if (!is_v1_dump(root))
    throw Error(fmt::format("{}: not a tfdbg v1 dump: it holds no {}* folder", root.string(), kDevicePrefix));
  V1Dump dump;
  std::ifstream losses(root / kLossesName);
  for (std::string line; std::getline(losses, line);)
    dump.damage.push_back({fmt::format("{}: {}", root.string(), line)});
  for (const fs::directory_entry& top : fs::directory_iterator(root)) {
    const std::string name = top.path().filename();
    if (name.starts_with(kMetadataPrefix)) add_file(dump, top.path(), nullptr, name);
    if (!name.starts_with(kDevicePrefix)) continue;
    const std::string device = device_of(name);
    try {
      for (const fs::directory_entry& entry : fs::recursive_directory_iterator(top.path())) {
        if (!entry.is_directory())
          add_file(dump, entry.path(), &device, entry.path().lexically_relative(top.path()));
      }
    } catch (const fs::filesystem_error& error) {
      dump.damage.push_back(
          {fmt::format("{}: cannot be listed: {}", top.path().string(), error.code().message())});
    }
  }
  const auto earlier = [](const auto& a, const auto& b) {
    return std::tie(a.time, a.file) < std::tie(b.time, b.file);
  };
  std::sort(dump.graphs.begin(), dump.graphs.end(), earlier);
  std::sort(dump.tensors.begin(), dump.tensors.end(), earlier);
  std::sort(dump.runs.begin(), dump.runs.end(), [](const auto& a, const auto& b) { return a.time < b.time; });
  return dump;
}

}  // namespace whynan::tfdbg
