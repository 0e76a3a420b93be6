#include "whynan/debug_ops/server/chunks.h"

#include <fmt/core.h>

namespace whynan::tfdbg {
namespace {

constexpr uint64_t kBookkeeping = 128;  // so that empty chunks are not free

}  // namespace

void ChunkAssembler::hold(uint64_t size) {
  if (!memory_.take(size))
    throw Error(fmt::format("unfinished graphs and tensors may hold at most {} bytes", memory_.limit()));
  held_ += size;
}

std::optional<std::string> ChunkAssembler::add(const Chunk& chunk) {
  if (chunk.count == 1) return std::string(chunk.bytes);
  const bool is_graph = chunk.kind == Chunk::kGraph;
  const std::string name = is_graph ? fmt::format("graph {}", chunk.graph_hash) : chunk.key.text();
  const auto entry =
      open_.try_emplace(fmt::format("{},{},{}", name, chunk.key.device, chunk.time), Open{chunk.count}).first;
  Open& open = entry->second;
  if (open_.size() > kMaxOpen)
    throw Error(fmt::format("a stream may have at most {} unfinished graphs and tensors", kMaxOpen));
  if (open.count != chunk.count || open.chunks.contains(chunk.index))
    throw Error(
        fmt::format("chunk {} of {} does not fit the earlier ones of {}", chunk.index, chunk.count, name));
  hold(chunk.bytes.size() + kBookkeeping);
  open.held += chunk.bytes.size() + kBookkeeping;
  open.chunks.emplace(chunk.index, chunk.bytes);
  if (std::ssize(open.chunks) < open.count) return std::nullopt;

  std::vector<std::string> parts;
  for (auto& [index, part] : open.chunks) parts.push_back(std::move(part));
  memory_.give_back(open.held);
  held_ -= open.held;
  open_.erase(entry);
  if (!is_graph) return join_tensor_chunks(parts);
  std::string graph_def;
  for (const std::string& part : parts) graph_def += part;
  return graph_def;
}

}  // namespace whynan::tfdbg
