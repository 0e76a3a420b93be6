#include "whynan/debug_ops/server/code.h"

#include <algorithm>
#include <utility>

#include "whynan/formats/tensorflow/wire.h"

namespace whynan::tfdbg {
namespace {

using wire::bytes;
using wire::Reader;
using wire::varint;

constexpr uint64_t kMaxKept = uint64_t{256} << 20U;
constexpr size_t kMaxTracebacks = 256;
constexpr size_t kLongestText = 4096;
constexpr size_t kRecordFraming = 16;

void read_stack(std::string_view code_def, std::vector<Traceback::Frame>& stack) {
  wire::read(code_def, [&](uint32_t outer, Reader& traces) {
    if (outer != bytes(1)) return;
    Traceback::Frame& frame = stack.emplace_back();
    wire::read(wire::view(traces), [&](uint32_t label, Reader& in) {
      if (label == varint(2)) frame.line = in.get_int32();
      if (label == varint(6)) frame.file = in.get_int64();
      if (label == varint(7)) frame.function = in.get_int64();
    });
  });
}

// An OpLogProto has entries for nodes, and a table of strings.
void read_op_log(std::string_view op_log, Traceback& traceback) {
  wire::read(op_log, [&](uint32_t outer, Reader& entries) {
    if (outer != bytes(1) && outer != bytes(2)) return;
    std::string_view text;
    int64_t id = 0;
    std::vector<Traceback::Frame> stack;
    const bool is_node = outer == bytes(1);
    wire::read(wire::view(entries), [&](uint32_t label, Reader& in) {
      if (label == bytes(is_node ? 1 : 2)) text = wire::view(in).substr(0, kLongestText);
      if (label == varint(1)) id = in.get_int64();
      if (label == bytes(4)) read_stack(wire::view(in), stack);
    });
    if (is_node) {
      traceback.stacks[std::string(text)] = std::move(stack);
    } else {
      traceback.texts[id] = text;
    }
  });
}

SourceFile decode_source(std::string_view message) {
  SourceFile file;
  wire::read(message, [&](uint32_t label, Reader& in) {
    if (label == bytes(1)) file.host = wire::view(in);
    if (label == bytes(2)) file.path = wire::view(in);
    if (label == bytes(5)) file.lines.emplace_back(wire::view(in));
  });
  return file;
}

}  // namespace

void CodeInbox::add_traceback(const std::string& host, std::string_view message) {
  Traceback traceback;
  wire::read(message, [&](uint32_t label, Reader& in) {
    if (label == bytes(5)) read_op_log(wire::view(in), traceback);
  });
  if (traceback.stacks.empty()) return;  // an eager call has no graph
  tracebacks_.emplace_back(host, std::move(traceback));
  received_ += message.size();
}

void CodeInbox::add_sources(const std::string& host, std::string_view message) {
  wire::read(message, [&](uint32_t label, Reader& in) {
    if (label != bytes(1)) return;
    const std::string_view file = wire::view(in);
    sources_[{host, decode_source(file).path}] = {std::make_shared<std::string>(file)};
    received_ += file.size() + sizeof(Source);
  });
}

bool CodeInbox::is_full() const { return received_ > kMaxKept || tracebacks_.size() > kMaxTracebacks; }

Code CodeInbox::with_sources(const std::string& host, Traceback traceback) {
  Code code{std::move(traceback)};
  for (const auto& [id, text] : code.traceback.texts) {
    const auto source = sources_.find({host, text});
    if (source == sources_.end()) continue;
    code.sources[text] = source->second.message;
    source->second.claimed = true;
  }
  return code;
}

std::optional<Code> CodeInbox::claim(const std::string& host, const CoreMetadata& run) {
  const auto found = std::find_if(tracebacks_.rbegin(), tracebacks_.rend(), [&](const auto& entry) {
    const auto has = [&](const std::string& name) {
      return entry.second.stacks.contains(name.substr(0, name.find(':')));
    };
    return entry.first == host && std::all_of(run.output_names.begin(), run.output_names.end(), has) &&
           std::all_of(run.target_nodes.begin(), run.target_nodes.end(), has);
  });
  if (found == tracebacks_.rend()) return std::nullopt;
  Code code = with_sources(host, std::move(found->second));
  tracebacks_.erase(std::next(found).base());
  return code;
}

std::vector<Code> CodeInbox::take_unclaimed() {
  std::vector<Code> codes;
  for (auto& [host, traceback] : tracebacks_) codes.push_back(with_sources(host, std::move(traceback)));
  for (const auto& [place, source] : sources_) {
    if (!source.claimed) codes.push_back({.sources = {{place.second, source.message}}});
  }
  *this = {};
  return codes;
}

void CodeWriter::add(EncodedRecord record) {
  if (!disk_.take(record.bytes.size() + kRecordFraming))
    throw WriteError("the limit on disk use was reached");
  if (!writer_) writer_.emplace(folder_);
  writer_->add(std::move(record));
}

void CodeWriter::write(const Code& code) {
  std::map<std::string, int64_t> file_indices;
  const auto index_of = [&](const std::string& path) {
    if (const auto known = file_indices.find(path); known != file_indices.end()) return known->second;
    const auto source = code.sources.find(path);
    add(encode(source != code.sources.end() ? decode_source(*source->second) : SourceFile{.path = path}));
    return file_indices[path] = files_++;
  };
  const auto text_of = [&](int64_t id) {
    const auto text = code.traceback.texts.find(id);
    return text != code.traceback.texts.end() ? text->second : "";
  };
  for (const auto& [path, message] : code.sources) index_of(path);

  std::map<Traceback::Frame, std::string> frame_ids;
  for (const auto& [node, stack] : code.traceback.stacks) {
    GraphOp op{.name = node};
    for (const Traceback::Frame& frame : stack) {
      std::string& id = frame_ids[frame];
      if (id.empty()) {
        id = std::to_string(++frames_);
        add(encode(StackFrame{0, id, index_of(text_of(frame.file)), frame.line, text_of(frame.function)}));
      }
      op.frame_ids.emplace_back(id);
    }
    add(encode(op));
  }
  if (writer_) writer_->flush();
}

}  // namespace whynan::tfdbg
