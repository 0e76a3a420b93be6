#include <fmt/core.h>

#include <cmath>

#include "whynan/formats/import/frames.h"
#include "whynan/formats/import/v2_survey.h"
#include "whynan/formats/tensorflow/graph_def.h"
#include "whynan/inspect/producers.h"
#include "whynan/inspect/recording.h"

namespace whynan::inspect {
namespace {

using tfdbg::Mode;
using tfdbg::SetFile;

std::string_view name_of(Mode mode) {
  constexpr std::array<std::string_view, 9> kNames = {
      "UNSPECIFIED",    "NO_TENSOR",   "CURT_HEALTH",
      "CONCISE_HEALTH", "FULL_HEALTH", "SHAPE",
      "FULL_NUMERICS",  "FULL_TENSOR", "REDUCE_INF_NAN_THREE_SLOTS"};
  return kNames[static_cast<size_t>(mode) < kNames.size() ? static_cast<size_t>(mode) : 0];
}

Contents contents_of(Mode mode, const tf::Tensor& stored) try {
  if (mode == Mode::kFullTensor) return {summary_of(stored), &stored};
  tfdbg::Reading reading;
  tfdbg::read_v2_summary(mode, stored, reading);
  return {summary_of(reading), &stored};
} catch (const Error& error) {
  return Contents::damaged(error.what());
}

// Numbers the outputs of one pass, and reads those that are wanted.
struct Pass {
  const Chooser& choose;
  const Visitor& visit;
  int64_t number = 0;
  bool is_stopped = false;

  void offer(Entry entry, Mode mode, double wall_time, const tf::Tensor& stored) {
    if (is_stopped) return;
    entry.number = number++;
    entry.debug_op = name_of(mode);
    entry.time = std::llround(wall_time * 1e6);
    entry.has_elements = mode == Mode::kFullTensor;
    const Want want = choose(entry);
    is_stopped = want == Want::kStop;
    if (want == Want::kRead) visit(entry, contents_of(mode, stored));
  }
};

// A graph's op is the node "function/op". An eager op, or a call, is a node for each stack that it ran at.
class V2Recording final : public Recording {
 public:
  explicit V2Recording(const std::filesystem::path& path)
      : survey_(tfdbg::survey_v2(path)), definitions_(survey_.sets[0].files) {
    note_gaps(survey_.trace);
    for (const tfdbg::DebuggedGraph& graph : definitions_.graphs) scope_of(graph.id, graph.name);
    for (tfdbg::GraphOp op; definitions_.next(op);) add_op(op);
    add_executions();
    for (const tfdbg::DebuggedDevice& device : definitions_.devices) devices_[device.id] = device.name;
  }

  [[nodiscard]] std::string_view kind() const override { return "tfdbg2"; }

  void offer_entries(const Chooser& choose, const Visitor& visit) override {
    Pass pass{choose, visit};
    auto journal = survey_.trace.journals.begin();
    for (const tfdbg::SurveyedSet& set : survey_.sets)
      stream_set(set, journal++->second.progress.trains, pass);
  }

  std::string check_order() override {
    // Behind damage there may be any definition, and the notes name that already.
    if (!definitions_.damage(SetFile::kGraphs)) {
      stream(
          [&](const Entry& entry) {
            const Node& node = graph_[entry.node];
            if (node.op.empty()) throw Error(fmt::format("no graph of the dump has the node {}", node.name));
            return Want::kSkip;
          },
          {});
    }
    return "no tensor contradicts the graphs; their order is free, since no op waits for a v2 debug op";
  }

  [[nodiscard]] std::vector<std::string> source(const std::string& path,
                                                const std::map<int64_t, std::string>&) const override {
    for (const tfdbg::SourceFile& file : definitions_.source_files) {
      if (file.path == path) return file.lines;
    }
    return {};
  }

 private:
  // A function that was traced again has a second graph of the same name.
  const std::string& scope_of(std::string_view graph_id, std::string_view name) {
    if (const auto known = scopes_.find(graph_id); known != scopes_.end()) return known->second;
    const std::string wanted(name.empty() ? "graph" : name);
    std::string scope = wanted;
    for (int& taken = scope_names_[wanted]; taken++ > 0;) {
      scope = fmt::format("{}_{}", wanted, taken - 1);
      if (scope_names_.try_emplace(scope, 1).second) break;
    }
    return scopes_.emplace(graph_id, scope + "/").first->second;
  }

  NodeId graph_node(std::string_view graph_id, std::string_view op_name) {
    return graph_.named(name_.assign(scope_of(graph_id, "")).append(op_name));
  }

  const Stack* stack_of(const std::vector<std::string_view>& frame_ids) {
    const auto [known, is_new] = stacks_.try_emplace(frames_.find(frame_ids));
    if (is_new) known->second = frames_.stack(known->first);
    return &known->second;
  }

  void add_op(const tfdbg::GraphOp& op) try {
    scope_of(op.graph_id, op.graph_name);
    const NodeId id = graph_node(op.graph_id, op.name);
    graph_[id].op = op.type;
    graph_[id].device = op.device;
    graph_[id].stack = stack_of(op.frame_ids);
    for (int position = 0; position < std::ssize(op.inputs); ++position) {
      const tf::TensorName source = tf::parse_tensor_name(op.inputs[position]);
      graph_.connect({graph_node(op.graph_id, source.node), source.slot, id, position});
    }
  } catch (const std::invalid_argument& error) {
    definitions_.reject(SetFile::kGraphs, error.what());  // as the survey did, which reported it
  }

  NodeId eager_node(const tfdbg::BriefExecution& execution) {
    name_.assign(execution.type).append(1, '\0').append(execution.location);
    const auto [known, is_new] = eager_nodes_.try_emplace(name_);
    if (!is_new) return known->second;
    const std::string type(execution.type);
    known->second = graph_.add(type, type, nullptr);
    try {
      graph_[known->second].stack = stack_of(execution.decode_frame_ids());
    } catch (const Error& error) {
      note(fmt::format("not read: the stack of {}: {}", type, error.what()));
    }
    return known->second;
  }

  void add_executions() {
    Producers producers;
    for (tfdbg::BriefExecution execution; definitions_.next(execution);) {
      const NodeId id = eager_node(execution);
      for (int position = 0; position < std::ssize(execution.input_ids); ++position)
        graph_.connect(producers.read({static_cast<uint64_t>(execution.input_ids[position])}, id, position));
      for (int slot = 0; slot < std::ssize(execution.output_ids); ++slot)
        producers.write({static_cast<uint64_t>(execution.output_ids[slot])}, id, slot);
    }
    if (producers.may_have_missed()) note(Producers::kForgetfulNote);
  }

  void offer_outputs(const tfdbg::BriefExecution& execution, std::optional<int64_t> step, Pass& pass) {
    const tf::Tensor absent;
    Entry entry{.node = eager_node(execution), .step = step};
    for (size_t slot = 0; slot < std::max(execution.output_ids.size(), execution.tensors.size()); ++slot) {
      entry.slot = static_cast<int>(slot);
      entry.device =
          slot < execution.output_device_ids.size() ? devices_[execution.output_device_ids[slot]] : "";
      pass.offer(entry, execution.mode, execution.wall_time,
                 slot < execution.tensors.size() ? execution.tensors[slot] : absent);
    }
  }

  void stream_set(const tfdbg::SurveyedSet& set, bool trains, Pass& pass) {
    tfdbg::V2Reader reader(set.files);
    tfdbg::BriefExecution execution;
    tfdbg::GraphTrace trace;
    bool has_execution = &set == survey_.sets.data() && reader.next(execution);
    bool has_trace = reader.next(trace);
    for (int64_t executions = 0, traces = 0; (has_execution || has_trace) && !pass.is_stopped;) {
      if (has_trace && (!has_execution || trace.wall_time <= execution.wall_time)) {
        pass.offer({.node = graph_node(trace.graph_id, trace.op_name),
                    .slot = static_cast<int>(trace.slot),
                    .device = trace.device,
                    .step = trains ? set.traces.of(traces++) : std::nullopt},
                   trace.mode, trace.wall_time, trace.tensor);
        has_trace = reader.next(trace);
      } else {
        offer_outputs(execution, trains ? set.executions.of(executions++) : std::nullopt, pass);
        has_execution = reader.next(execution);
      }
    }
  }

  tfdbg::V2Survey survey_;
  tfdbg::V2Reader definitions_;
  tfdbg::Frames frames_{definitions_};
  std::map<std::string, std::string, std::less<>> scopes_;
  std::map<std::string, int> scope_names_;
  std::map<tfdbg::FrameList, Stack> stacks_;
  std::unordered_map<std::string, NodeId> eager_nodes_;
  std::map<int64_t, std::string_view> devices_;
  std::string name_;  // reused, so that finding a record's node allocates nothing
};

}  // namespace

std::unique_ptr<Recording> open_v2_dump(const std::filesystem::path& path) {
  return std::make_unique<V2Recording>(path);
}

}  // namespace whynan::inspect
