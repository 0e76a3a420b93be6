#include "whynan/formats/tfdbg/v2_records.h"

#include "whynan/formats/tensorflow/padding.h"
#include "whynan/formats/tensorflow/wire.h"

namespace whynan::tfdbg {
namespace {

using wire::bytes;
using wire::put;
using wire::put_int;
using wire::Reader;
using wire::varint;
using wire::view;
using wire::Writer;

// The fields of DebugEvent.
enum Payload : uint32_t {
  kMetadata = 3,
  kSourceFile = 4,
  kStackFrame = 6,
  kGraphOp = 7,
  kGraph = 8,
  kExecution = 9,
  kTrace = 10,
  kDevice = 12,
};

template <class Fill>
EncodedRecord event_of(SetFile file, double wall_time, Payload payload, Fill fill) {
  EncodedRecord record{file};
  Writer out(record.bytes);
  wire::put_double(out, 1, wall_time);
  wire::put_message(out, payload, fill);
  return record;
}

template <class Handle>
bool read_payload(std::string_view event, Payload payload, double& wall_time, Handle handle) {
  bool found = false;
  wall_time = 0;
  wire::read(event, [&](uint32_t label, Reader& in) {
    if (label == wire::fixed64(1)) wall_time = in.get_double();
    if (label != bytes(payload)) return;
    found = true;
    wire::read(view(in), handle);
  });
  return found;
}

bool is_integers(uint32_t label, uint32_t field) { return label == bytes(field) || label == varint(field); }

void put_integers(Writer& out, uint32_t field, const std::vector<int64_t>& values) {
  out.add_packed_int64(field, values.begin(), values.end());
}

void put_texts(Writer& out, uint32_t field, const auto& texts) {
  for (const auto& text : texts) out.add_bytes(field, text.data(), text.size());
}

void put_tensor(Writer& out, uint32_t field, const tf::Tensor& tensor) {
  std::string scratch;
  const tf::EncodedTensor encoded = tf::encode(tensor, scratch);
  out.add_bytes_vectored(field, encoded.head, encoded.content);
}

void put_location(Writer& out, const auto& record) {
  wire::put_message(out, 8, [&](Writer& location) {
    put(location, 1, record.host);
    put_texts(location, 2, record.frame_ids);
  });
}

void read_location(std::string_view location, auto& record) {
  wire::read(location, [&](uint32_t label, Reader& in) {
    if (label == bytes(1)) record.host = view(in);
    if (label == bytes(2)) record.frame_ids.push_back(view(in));
  });
}

bool read_execution(std::string_view event, Execution& record, std::string_view& location) {
  location = {};
  record.type = record.graph_id = record.host = {};
  record.mode = {};
  for (auto* ids : {&record.input_ids, &record.output_ids, &record.output_device_ids}) ids->clear();
  record.frame_ids.clear();
  size_t tensors = 0;
  tf::SharedPadding padding(event);
  const bool found = read_payload(event, kExecution, record.wall_time, [&](uint32_t label, Reader& in) {
    if (label == bytes(1)) record.type = view(in);
    if (label == bytes(3)) record.graph_id = view(in);
    if (is_integers(label, 4)) wire::read_integers(in, record.input_ids);
    if (is_integers(label, 5)) wire::read_integers(in, record.output_ids);
    if (label == varint(6)) record.mode = static_cast<Mode>(in.get_int32());
    if (label == bytes(8)) location = view(in);
    if (is_integers(label, 9)) wire::read_integers(in, record.output_device_ids);
    if (label != bytes(7)) return;
    constexpr size_t kMaxOutputs = size_t{1} << 20U;
    if (tensors == kMaxOutputs) throw Error("an execution has more than a million outputs");
    if (tensors == record.tensors.size()) record.tensors.emplace_back();
    tf::decode(view(in), record.tensors[tensors]);
    padding.count(record.tensors[tensors++]);
  });
  record.tensors.resize(tensors);
  return found;
}

}  // namespace

EncodedRecord encode(const Metadata& record) {
  return event_of(SetFile::kMetadata, record.wall_time, kMetadata, [&](Writer& out) {
    put(out, 1, record.tensorflow_version);
    put(out, 2, record.file_version);
    put(out, 3, record.run_id);
  });
}

bool decode(std::string_view event, Metadata& record) {
  record = {.file_version = ""};
  return read_payload(event, kMetadata, record.wall_time, [&](uint32_t label, Reader& in) {
    if (label == bytes(1)) record.tensorflow_version = view(in);
    if (label == bytes(2)) record.file_version = view(in);
    if (label == bytes(3)) record.run_id = view(in);
  });
}

EncodedRecord encode(const SourceFile& record) {
  return event_of(SetFile::kSourceFiles, record.wall_time, kSourceFile, [&](Writer& out) {
    put(out, 1, record.path);
    put(out, 2, record.host);
    put_texts(out, 3, record.lines);
  });
}

bool decode(std::string_view event, SourceFile& record) {
  record = {};
  return read_payload(event, kSourceFile, record.wall_time, [&](uint32_t label, Reader& in) {
    if (label == bytes(1)) record.path = view(in);
    if (label == bytes(2)) record.host = view(in);
    if (label == bytes(3)) record.lines.emplace_back(view(in));
  });
}

EncodedRecord encode(const StackFrame& record) {
  return event_of(SetFile::kStackFrames, record.wall_time, kStackFrame, [&](Writer& out) {
    put(out, 1, record.id);
    wire::put_message(out, 2, [&](Writer& place) {
      place.add_int64(1, record.file_index);  // proto2, where a zero is written
      place.add_int64(2, record.line);
      put(place, 4, record.function);
    });
  });
}

bool decode(std::string_view event, StackFrame& record) {
  record = {};
  return read_payload(event, kStackFrame, record.wall_time, [&](uint32_t outer, Reader& frame) {
    if (outer == bytes(1)) record.id = view(frame);
    if (outer != bytes(2)) return;
    wire::read(view(frame), [&](uint32_t label, Reader& in) {
      if (label == varint(1)) record.file_index = in.get_int32();
      if (label == varint(2)) record.line = in.get_int32();
      if (label == bytes(4)) record.function = view(in);
    });
  });
}

EncodedRecord encode(const DebuggedDevice& record) {
  return event_of(SetFile::kGraphs, record.wall_time, kDevice, [&](Writer& out) {
    put(out, 1, record.name);
    put_int(out, 2, record.id);
  });
}

bool decode(std::string_view event, DebuggedDevice& record) {
  record = {};
  return read_payload(event, kDevice, record.wall_time, [&](uint32_t label, Reader& in) {
    if (label == bytes(1)) record.name = view(in);
    if (label == varint(2)) record.id = in.get_int32();
  });
}

EncodedRecord encode(const DebuggedGraph& record) {
  return event_of(SetFile::kGraphs, record.wall_time, kGraph, [&](Writer& out) {
    put(out, 1, record.id);
    put(out, 2, record.name);
    put(out, 6, record.outer_id);
  });
}

bool decode(std::string_view event, DebuggedGraph& record) {
  record = {};
  return read_payload(event, kGraph, record.wall_time, [&](uint32_t label, Reader& in) {
    if (label == bytes(1)) record.id = view(in);
    if (label == bytes(2)) record.name = view(in);
    if (label == bytes(6)) record.outer_id = view(in);
  });
}

EncodedRecord encode(const GraphOp& record) {
  return event_of(SetFile::kGraphs, record.wall_time, kGraphOp, [&](Writer& out) {
    put(out, 1, record.type);
    put(out, 2, record.name);
    put(out, 3, record.graph_name);
    put(out, 4, record.graph_id);
    put(out, 5, record.device);
    put_texts(out, 6, record.inputs);
    put_int(out, 7, std::ssize(record.output_ids));
    put_location(out, record);
    put_integers(out, 9, record.output_ids);
  });
}

bool decode(std::string_view event, GraphOp& record) {
  record = {};
  return read_payload(event, kGraphOp, record.wall_time, [&](uint32_t label, Reader& in) {
    if (label == bytes(1)) record.type = view(in);
    if (label == bytes(2)) record.name = view(in);
    if (label == bytes(3)) record.graph_name = view(in);
    if (label == bytes(4)) record.graph_id = view(in);
    if (label == bytes(5)) record.device = view(in);
    if (label == bytes(6)) record.inputs.push_back(view(in));
    if (label == bytes(8)) read_location(view(in), record);
    if (is_integers(label, 9)) wire::read_integers(in, record.output_ids);
  });
}

EncodedRecord encode(const Execution& record) {
  return event_of(SetFile::kExecution, record.wall_time, kExecution, [&](Writer& out) {
    put(out, 1, record.type);
    put_int(out, 2, std::ssize(record.output_ids));
    put(out, 3, record.graph_id);
    put_integers(out, 4, record.input_ids);
    put_integers(out, 5, record.output_ids);
    put_int(out, 6, static_cast<int32_t>(record.mode));
    for (const tf::Tensor& tensor : record.tensors) put_tensor(out, 7, tensor);
    put_location(out, record);
    put_integers(out, 9, record.output_device_ids);
  });
}

bool decode(std::string_view event, Execution& record) {
  std::string_view location;
  const bool found = read_execution(event, record, location);
  read_location(location, record);
  return found;
}

bool decode(std::string_view event, BriefExecution& record) {
  return read_execution(event, record, record.location);
}

std::vector<std::string_view> BriefExecution::decode_frame_ids() const {
  Execution whole;
  read_location(location, whole);
  return std::move(whole.frame_ids);
}

EncodedRecord encode(const GraphTrace& record) {
  std::string trace;
  Writer out(trace);
  put(out, 1, record.graph_id);
  put(out, 2, record.op_name);
  put_int(out, 3, record.slot);
  put_int(out, 4, static_cast<int32_t>(record.mode));
  put(out, 6, record.device);
  std::string time;
  Writer(time).add_double(1, record.wall_time);
  std::string scratch;
  tf::EncodedTensor message = tf::encode(record.tensor, scratch);
  message.nest(std::move(trace), 5);
  message.nest(std::move(time), kTrace);
  if (!scratch.empty()) return {SetFile::kTraces, message.joined()};
  return {SetFile::kTraces, std::move(message.head), message.content};
}

bool decode(std::string_view event, GraphTrace& record) {
  record.graph_id = record.op_name = record.device = {};
  record.slot = 0;
  record.mode = {};
  std::string_view tensor;
  const bool found = read_payload(event, kTrace, record.wall_time, [&](uint32_t label, Reader& in) {
    if (label == bytes(1)) record.graph_id = view(in);
    if (label == bytes(2)) record.op_name = view(in);
    if (label == varint(3)) record.slot = in.get_int32();
    if (label == varint(4)) record.mode = static_cast<Mode>(in.get_int32());
    if (label == bytes(5)) tensor = view(in);
    if (label == bytes(6)) record.device = view(in);
  });
  tf::decode(tensor, record.tensor);
  return found;
}

}  // namespace whynan::tfdbg
