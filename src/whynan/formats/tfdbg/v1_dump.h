#pragma once

#include <filesystem>
#include <functional>

#include "whynan/base/error.h"
#include "whynan/formats/tensorflow/event.h"

// The folder that a file:// URL of tfdbg's first version names: one file for each tensor, graph and run.
namespace whynan::tfdbg {

inline constexpr std::string_view kDefaultDevice = "/job:localhost/replica:0/task:0/device:CPU:0";

// What one debug op watches.
struct WatchKey {
  std::string device{kDefaultDevice};
  std::string node;
  int slot = 0;
  std::string debug_op;

  // "node:slot:debug_op"
  [[nodiscard]] std::string text() const;
};

// The Event in which a tensor travels, in a file or to a server. Times are in microseconds since 1970.
tf::EncodedTensor tensor_event(const WatchKey& key, const tf::Tensor& tensor, int64_t time,
                               std::string& scratch);

// What one Session.run was asked for.
struct CoreMetadata {
  int64_t global_step = -1;
  int64_t session_run_index = 0;
  int64_t executor_step_index = 0;
  std::vector<std::string> input_names;
  std::vector<std::string> output_names;
  std::vector<std::string> target_nodes;
  int64_t time = 0;
  // Only for a server: the path of the grpc:// URL, and what tells one process of whynan's from the next.
  std::string grpc_path;
  std::string client_id;
};

// The serialized Event in which it travels, and back from that Event's log message, which may throw Error.
std::string metadata_event(const CoreMetadata& metadata);
CoreMetadata decode_metadata(const std::string& text, int64_t time);

// Each returns the new file, and throws WriteError. A name that would lead out of `root` is
// std::invalid_argument.
std::filesystem::path dump_tensor(const std::filesystem::path& root, const WatchKey& key,
                                  const tf::Tensor& tensor, int64_t time);
std::filesystem::path dump_graph(const std::filesystem::path& root, std::string_view device,
                                 std::string graph_def, int64_t time);
std::filesystem::path dump_core_metadata(const std::filesystem::path& root, const CoreMetadata& metadata);
// Says that the dump lacks something. A reader lists `what`, one line, as damage.
void dump_loss(const std::filesystem::path& root, std::string_view what);

// A server keeps the dump of its client 0 in `root` itself, and those of the others below it.
std::filesystem::path client_folder(const std::filesystem::path& root, int64_t client);
// A v2 file set in this folder of a dump holds the stacks of its nodes, and their source files.
inline constexpr std::string_view kCodeFolder = "code";

struct DumpedTensor {
  WatchKey key;
  int64_t time = 0;
  std::filesystem::path file;

  // The tensor lives for the length of the call. Throws Error, with the file's name.
  void read(const std::function<void(const tf::Tensor&)>& use) const;
};

struct DumpedGraph {
  std::string device;
  int64_t time = 0;
  std::string graph_def;
  std::filesystem::path file;
};

// Every list is in the order of time.
struct V1Dump {
  std::vector<CoreMetadata> runs;
  std::vector<DumpedGraph> graphs;
  std::vector<DumpedTensor> tensors;
  std::vector<Damage> damage;
};

bool is_v1_dump(const std::filesystem::path& root);
// Opens no tensor's file. Throws Error if `root` is no dump.
V1Dump read_v1_dump(const std::filesystem::path& root);

}  // namespace whynan::tfdbg
