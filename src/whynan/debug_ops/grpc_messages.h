#pragma once

#include <span>

#include "whynan/formats/tfdbg/v1_dump.h"

// The messages of TensorFlow's EventListener.SendEvents. Decoding throws Error, and borrows from its input.
namespace whynan::tfdbg {

inline constexpr size_t kChunkBytes = 4'096'000;

// With kReadWrite an op sends its tensor and then waits for a reply: a breakpoint.
enum class GateState : int32_t { kUnspecified, kDisabled, kReadOnly, kReadWrite };

struct GateChange {
  WatchKey key;  // for all devices
  GateState state = GateState::kUnspecified;
};
std::string encode_reply(std::span<const GateChange> changes);
std::vector<GateChange> decode_reply(std::string_view reply);

// Of "node:slot:DebugOp". Throws Error.
WatchKey parse_watch_key(std::string_view text);

using SendEvent = std::function<void(std::string_view event)>;
// Throws std::invalid_argument, before it sends anything, for a string that is longer than a chunk.
void send_in_chunks(const WatchKey& key, const tf::Tensor& tensor, int64_t time, const SendEvent& send);
void send_in_chunks(const DumpedGraph& graph, const SendEvent& send);

struct Chunk {
  enum Kind : uint8_t { kOther, kGraph, kMetadata, kTensor };

  Kind kind = kOther;
  WatchKey key;  // a graph has only the device
  int64_t time = 0;
  int64_t index = 0;
  int64_t count = 1;
  std::string_view graph_hash;
  std::string_view bytes;  // part of a GraphDef, the JSON of a run, or a TensorProto with part of the content
};
Chunk decode_chunk(std::string_view event);

// The TensorProto that the `bytes` of these chunks make up.
std::string join_tensor_chunks(std::span<const std::string> chunks);

}  // namespace whynan::tfdbg
