#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "whynan/trace/records.h"

// A block is the payload of one frame: a protobuf message with a header and any number of records.
namespace whynan {

// An Event that borrows its parts, so that recording an op allocates nothing.
struct OutputView {
  ValueId value;
  DType dtype = DType::kUnknown;
  std::span<const int64_t> shape;
  const Health* health = nullptr;
  std::optional<uint64_t> hash;
  const Histogram* histogram = nullptr;
};
struct EventView {
  uint64_t sequence = 0;
  uint32_t site = 0;
  int64_t step = 0;
  std::span<const ValueId> inputs;
  std::span<const OutputView> outputs;
};

std::string begin_block(std::string_view process);
void append_record(std::string& block, const Record& record);
void append_event(std::string& block, const EventView& event);

using StackFilter = std::function<bool(uint32_t id)>;  // stacks are most of a journal, and slow to decode
using RecordHandler = std::function<void(std::string_view process, Record&& record)>;

// Skips fields that it does not know. Throws Error for a malformed block or a newer format version.
void decode_block(std::string_view block, const RecordHandler& handle, const StackFilter& wants = {});

}  // namespace whynan
