#include "whynan/debug_ops/grpc_messages.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "whynan/formats/tensorflow/wire.h"

namespace whynan::tfdbg {
namespace {

using nlohmann::json;
using wire::bytes;
using wire::Reader;
using wire::varint;
using wire::Writer;

constexpr size_t kLongestName = 2048;
constexpr size_t kStringOverhead = 6;  // the field's label and length

template <class Number>
Number natural_number(std::string_view text, std::string_view what) {
  Number number = 0;
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || stop != text.data() + text.size() || number < 0)
    throw Error(fmt::format("{} is \"{:.40}\", which is not a number", what, text));
  return number;
}

std::string_view take_until(std::string_view& text, char separator) {
  const size_t end = text.find(separator);
  if (end == std::string_view::npos)
    throw Error("a graph's chunk does not start with hash,device,time|index|count|");
  const std::string_view part = text.substr(0, end);
  text.remove_prefix(end + 1);
  return part;
}

std::string_view field_of(std::string_view message, uint32_t field) {
  std::string_view found;
  wire::read(message, [&](uint32_t label, Reader& in) {
    if (label == bytes(field)) found = wire::view(in);
  });
  return found;
}

Chunk graph_chunk(std::string_view text) {
  Chunk chunk{.kind = Chunk::kGraph, .graph_hash = take_until(text, ',')};
  chunk.key.device = take_until(text, ',');
  chunk.time = natural_number<int64_t>(take_until(text, '|'), "a graph's time");
  chunk.index = natural_number<int64_t>(take_until(text, '|'), "a chunk's index");
  chunk.count = natural_number<int64_t>(take_until(text, '|'), "the number of chunks");
  chunk.bytes = text;
  return chunk;
}

Chunk tensor_chunk(std::string_view value, int64_t time) try {
  Chunk chunk{Chunk::kTensor, parse_watch_key(field_of(value, 7)), time};
  const json content = json::parse(field_of(field_of(field_of(value, 9), 1), 2));
  const auto integer = [&](const char* name, int64_t absent) {
    if (content.contains(name) && !content[name].is_number_integer())
      throw Error(fmt::format("a tensor's {} is not an integer", name));
    return content.value(name, absent);
  };
  chunk.key.device = content.value("device", "");
  chunk.index = integer("chunkIndex", 0);
  chunk.count = std::max<int64_t>(integer("numChunks", 1), 1);
  chunk.bytes = field_of(value, 8);
  return chunk;
} catch (const json::exception&) {
  throw Error("a tensor's metadata is not the JSON that it should be");
}

// Where each chunk's strings end.
std::vector<size_t> split_strings(const WatchKey& key, const std::vector<std::string>& strings) {
  std::vector<size_t> ends;
  size_t filled = 0;
  for (size_t index = 0; index < strings.size(); ++index) {
    const size_t size = strings[index].size() + kStringOverhead;
    if (size > kChunkBytes) {
      throw std::invalid_argument(fmt::format("string {} of {} has {} bytes, and a gRPC chunk holds {}",
                                              index, key.text(), strings[index].size(),
                                              kChunkBytes - kStringOverhead));
    }
    if (filled + size > kChunkBytes) {
      ends.push_back(index);
      filled = 0;
    }
    filled += size;
  }
  ends.push_back(strings.size());
  return ends;
}

size_t chunks_in(std::string_view content) {
  return std::max<size_t>((content.size() + kChunkBytes - 1) / kChunkBytes, 1);
}

}  // namespace

std::string encode_reply(std::span<const GateChange> changes) {
  std::string reply;
  Writer out(reply);
  for (const GateChange& change : changes) {
    wire::put_message(out, 1, [&](Writer& inner) {
      wire::put_int(inner, 1, static_cast<int32_t>(change.state));
      wire::put(inner, 2, change.key.node);
      wire::put_int(inner, 3, change.key.slot);
      wire::put(inner, 4, change.key.debug_op);
    });
  }
  return reply;
}

std::vector<GateChange> decode_reply(std::string_view reply) {
  std::vector<GateChange> changes;
  wire::read(reply, [&](uint32_t outer, Reader& list) {
    if (outer != bytes(1)) return;
    GateChange& change = changes.emplace_back();
    wire::read(wire::view(list), [&](uint32_t label, Reader& in) {
      if (label == varint(1)) change.state = GateState{in.get_int32()};
      if (label == bytes(2)) change.key.node = wire::view(in);
      if (label == varint(3)) change.key.slot = in.get_int32();
      if (label == bytes(4)) change.key.debug_op = wire::view(in);
    });
  });
  return changes;
}

WatchKey parse_watch_key(std::string_view text) {
  const size_t first = text.find(':');
  const size_t last = text.rfind(':');
  const std::string_view op = text.substr(last + 1);
  const auto is_plain = [](unsigned char letter) { return std::isalnum(letter) != 0; };
  if (first == 0 || first == last || text.size() > kLongestName || op.empty() ||
      !std::all_of(op.begin(), op.end(), is_plain)) {
    throw Error(fmt::format("\"{:.80}\" is not a watch key of the form node:slot:DebugOp", text));
  }
  return {.node = std::string(text.substr(0, first)),
          .slot = natural_number<int>(text.substr(first + 1, last - first - 1), "an output slot"),
          .debug_op = std::string(op)};
}

void send_in_chunks(const WatchKey& key, const tf::Tensor& tensor, int64_t time, const SendEvent& send) {
  std::string scratch;
  const std::string head = tf::encode(tf::Tensor::uninitialized(tensor.type, tensor.shape), scratch).head;
  const std::string_view content = tensor.has_numbers() ? tf::dense_bytes(tensor.view(), scratch) : "";
  const std::vector<size_t> ends = split_strings(key, tensor.strings);
  const size_t count = std::max(chunks_in(content), ends.size());
  size_t next_string = 0;
  for (size_t index = 0; index < count; ++index) {
    tf::EncodedTensor event{head,
                            content.empty() ? content : content.substr(index * kChunkBytes, kChunkBytes)};
    for (Writer out(event.head); index < ends.size() && next_string < ends[index]; ++next_string)
      out.add_bytes(8, tensor.strings[next_string]);
    if (!event.content.empty()) event.head += wire::field_header(4, event.content.size());

    const json place = {
        {"device", key.device}, {"outputSlot", key.slot}, {"numChunks", count}, {"chunkIndex", index}};
    std::string summary;
    tf::append_value(summary, {key.node, key.text(), "debugger",
                               place.dump(-1, ' ', false, json::error_handler_t::replace)});
    event.nest(std::string(field_of(summary, 1)), 8);
    event.nest("", 1);
    event.nest(tf::encode(tf::Event{static_cast<double>(time)}), 5);
    send(event.joined());
  }
}

void send_in_chunks(const DumpedGraph& graph, const SendEvent& send) {
  const std::string_view content = graph.graph_def;
  const size_t hash = std::hash<std::string_view>()(content);  // a server only groups chunks by it
  const size_t count = chunks_in(content);
  for (size_t index = 0; index < count; ++index) {
    std::string chunk = fmt::format("{},{},{}|{}|{}|{}", hash, graph.device, graph.time, index, count,
                                    content.substr(index * kChunkBytes, kChunkBytes));
    send(tf::encode(tf::Event{.wall_time = static_cast<double>(graph.time), .graph_def = std::move(chunk)}));
  }
}

Chunk decode_chunk(std::string_view event) {
  double time = 0;
  wire::read(event, [&](uint32_t label, Reader& in) {
    if (label == wire::fixed64(1)) time = in.get_double();
  });
  if (!(time >= 0 && time < 1e18)) throw Error(fmt::format("an event has the absurd time {}", time));
  Chunk chunk;
  if (const std::string_view value = field_of(field_of(event, 5), 1); !value.empty()) {
    chunk = tensor_chunk(value, static_cast<int64_t>(time));
  } else if (const std::string_view graph = field_of(event, 4); !graph.empty()) {
    chunk = graph_chunk(graph);
  } else if (const std::string_view text = field_of(field_of(event, 6), 2); !text.empty()) {
    chunk = {.kind = Chunk::kMetadata, .time = static_cast<int64_t>(time), .bytes = text};
  }
  if (chunk.index < 0 || chunk.index >= chunk.count)
    throw Error(fmt::format("a chunk has the index {} among {}", chunk.index, chunk.count));
  if (chunk.key.device.size() + chunk.graph_hash.size() > kLongestName)
    throw Error(fmt::format("a device's name is longer than {} bytes", kLongestName));
  return chunk;
}

std::string join_tensor_chunks(std::span<const std::string> chunks) {
  size_t size = 0;
  for (const std::string& chunk : chunks) size += field_of(chunk, 4).size();
  std::string proto;
  Writer out(proto);
  for (const std::string& chunk : chunks) {
    const bool is_first = &chunk == chunks.data();
    wire::read(chunk, [&](uint32_t label, Reader& in) {
      if (is_first && label == varint(1)) out.add_int32(1, in.get_int32());
      if ((is_first && label == bytes(2)) || label == bytes(8)) out.add_bytes(label >> 3U, in.get_view());
    });
  }
  proto += wire::field_header(4, size);
  proto.reserve(proto.size() + size);
  for (const std::string& chunk : chunks) proto += field_of(chunk, 4);
  return proto;
}

}  // namespace whynan::tfdbg
