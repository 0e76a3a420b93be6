#include <fmt/core.h>

#include <map>

#include "whynan/base/source_lines.h"
#include "whynan/formats/export/export.h"
#include "whynan/formats/export/valid_text.h"
#include "whynan/formats/tensorflow/event.h"
#include "whynan/formats/tfdbg/summary_vectors.h"
#include "whynan/formats/tfdbg/v2_writer.h"

namespace whynan {
namespace {

namespace fs = std::filesystem;
using tfdbg::Mode;

constexpr int64_t kMaxLines = 1'000'000;

// The file as it is now, if its recorded lines are still there; else just those lines.
std::vector<std::string> lines_of(const std::string& path, const std::map<int64_t, std::string>& recorded) {
  std::vector<std::string> lines = unchanged_source(path, recorded);
  if (!lines.empty() || recorded.empty()) return lines;
  lines.resize(recorded.rbegin()->first);
  for (const auto& [number, source] : recorded) lines[number - 1] = source;
  return lines;
}

Mode best_mode(const Output& output) {
  const Health& health = output.health;
  const bool has_counts = health.knows(Health::kCount | Health::kFlags) &&
                          (health.knows(Health::kNonFiniteCounts) || !health.has_non_finite());
  const bool has_type = tf::has_data_type(output.dtype);
  if (has_counts)
    return has_type && output.shape && health.knows(Health::kSignCounts) ? Mode::kFullHealth
                                                                         : Mode::kConciseHealth;
  if (output.flagged || health.knows(Health::kFlags)) return Mode::kCurtHealth;
  return Mode::kNoTensor;
}

class Export {
 public:
  explicit Export(const fs::path& folder) : writer_(folder) {}

  void add_sources(const Trace& trace) {
    for (const auto& [process, journal] : trace.journals) {
      for (const auto& [id, stack] : journal.stacks) note_lines(stack);
    }
  }

  void add(const Journal& journal, const Event& event) {
    if (journal.process.rank != rank_ || &journal != journal_) begin_process(journal);
    const Site& site = journal.site(event.site);
    const std::string type =
        valid_text(site.inner_op.empty() ? site.op : fmt::format("{}_backward/{}", site.op, site.inner_op));
    tfdbg::Execution execution{
        .wall_time = start_ + 1e-6 * static_cast<double>(++ops_), .type = type, .host = host_};
    const std::vector<std::string>& frames = frames_of(journal, site.stack);
    execution.frame_ids.assign(frames.begin(), frames.end());
    for (const ValueId input : event.inputs) execution.input_ids.push_back(id_of(input, false));
    // An execution has one mode for all of its outputs.
    Mode mode = Mode::kUnspecified;
    for (const Output& output : event.outputs) {
      const Mode own = best_mode(output);
      if (own != Mode::kNoTensor && (mode == Mode::kUnspecified || own < mode)) mode = own;
    }
    execution.mode = mode == Mode::kUnspecified ? Mode::kNoTensor : mode;
    for (const Output& output : event.outputs) {
      execution.output_ids.push_back(id_of(output.value, true));
      execution.output_device_ids.push_back(devices_);
      if (execution.mode != Mode::kNoTensor) execution.tensors.push_back(summary_of(output, mode));
    }
    writer_.add(encode(execution));
  }

  int64_t finish() {
    writer_.flush();
    return ops_;
  }

 private:
  static tf::Tensor summary_of(const Output& output, Mode mode) {
    if (best_mode(output) == Mode::kNoTensor) return {};
    Health health = output.health;
    health.has_nan = health.has_nan || output.flagged;  // the flag is all that its mode keeps
    return tfdbg::v2_summary_vector(mode, -1, mode == Mode::kFullHealth ? tf::data_type_of(output.dtype) : 0,
                                    output.shape.value_or(Shape{}), health);
  }

  void note_lines(const Stack& stack) {
    for (const Frame& frame : stack.frames) {
      if (!frame.source.empty() && frame.line >= 1 && frame.line <= kMaxLines)
        recorded_lines_[frame.file][frame.line] = frame.source;
    }
  }

  void begin_process(const Journal& journal) {
    journal_ = &journal;
    rank_ = journal.process.rank;
    stacks_.clear();
    ids_.clear();
    writer_.add(encode(tfdbg::DebuggedDevice{
        start_, fmt::format("/job:localhost/replica:0/task:{}/device:CPU:0", rank_), ++devices_}));
  }

  // Only a storage's latest version is read, so a table by its low bits forgets little.
  int64_t id_of(ValueId value, bool is_new) {
    auto& [known, id] = ids_[value.storage % (1U << 20U)];
    if (is_new || id == 0 || known != value) std::tie(known, id) = std::pair(value, ++tensors_);
    return id;
  }

  int64_t file_index(const std::string& path) {
    const auto [entry, is_new] = files_.try_emplace(path, std::ssize(files_));
    if (!is_new) return entry->second;
    std::vector<std::string> lines = lines_of(path, recorded_lines_[path]);
    for (std::string& line : lines) line = valid_text(line);
    writer_.add(encode(tfdbg::SourceFile{start_, valid_text(path), host_, std::move(lines)}));
    return entry->second;
  }

  const std::vector<std::string>& frames_of(const Journal& journal, uint32_t stack) {
    const auto [entry, is_new] = stacks_.try_emplace(stack);
    if (!is_new) return entry->second;
    const auto found = journal.stacks.find(stack);
    std::vector<Frame> frames;
    if (found != journal.stacks.end()) {
      note_lines(found->second);
      frames = found->second.frames;
    }
    if (frames.empty()) frames.push_back({.file = "<unknown>"});  // the viewer needs one
    for (auto frame = frames.rbegin(); frame != frames.rend(); ++frame) {
      const auto [known, is_first] = frame_ids_.try_emplace({frame->file, frame->line, frame->function},
                                                            std::to_string(frame_ids_.size() + 1));
      // The time is that of the first op to use it, as a reader expects.
      const double time = start_ + 1e-6 * static_cast<double>(ops_);
      if (is_first)
        writer_.add(encode(tfdbg::StackFrame{time, known->second, file_index(frame->file), frame->line,
                                             valid_text(frame->function)}));
      entry->second.push_back(known->second);
    }
    return entry->second;
  }

  tfdbg::V2Writer writer_;
  double start_ = tf::seconds_since_1970();
  std::string host_ = tf::host_name();
  const Journal* journal_ = nullptr;
  int64_t rank_ = 0;
  int64_t ops_ = 0;
  int64_t tensors_ = 0;
  int64_t devices_ = 0;
  std::map<std::string, std::map<int64_t, std::string>> recorded_lines_;
  std::map<std::string, int64_t> files_;
  std::map<std::tuple<std::string, int64_t, std::string>, std::string> frame_ids_;
  std::unordered_map<uint32_t, std::vector<std::string>> stacks_;
  std::unordered_map<uint64_t, std::pair<ValueId, int64_t>> ids_;
};

}  // namespace

int64_t export_tfdbg2(Trace& trace, const fs::path& folder) {
  Export out(folder);
  out.add_sources(trace);
  read_all_events(trace, [&](const Journal& journal, const Event& event) {
    out.add(journal, event);
    return true;
  });
  return out.finish();
}

}  // namespace whynan
