#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "whynan/formats/import/dataflow.h"
#include "whynan/formats/import/eager_flow.h"
#include "whynan/formats/import/import.h"
#include "whynan/formats/import/v2_survey.h"
#include "whynan/formats/tensorflow/graph_def.h"
#include "whynan/formats/tfdbg/v2_writer.h"

namespace whynan::tfdbg {
namespace {

constexpr std::string_view kKeepAll = "; dump with circular_buffer_size=-1";

struct Function : DumpedFunction {
  bool updates_weights = false;  // by an op of its own
  bool trains = false;           // or by a function inside it
  const Node* first_traced = nullptr;
};

// "train_step" for "__inference_train_step_80".
std::string_view function_called(std::string_view op_type) {
  const size_t start = op_type.find('_', 2) + 1;
  return op_type.substr(start, op_type.rfind('_') - start);
}

class V2Import {
 public:
  // The first set of a run defines the graphs of all.
  V2Import(const FileSet& first, const FileSet& set, Journal& journal, const EventHandler* events)
      : is_first_(&first == &set),
        definitions_(first),
        records_(set),
        journal_(journal, events),
        progress_(journal.progress) {}

  void run(std::vector<Gap>& damage, SurveyedSet& steps) {
    add_graphs();
    bool has_execution = is_first_ && records_.next(execution_);
    journal_.step = 0;
    if (has_execution) look_for_dropped_executions();
    for (bool has_trace = records_.next(trace_); (has_trace || has_execution) && !journal_.is_stopped();) {
      // An execution is written after the traces of the function that it calls.
      const auto trace_is_next = [&] {
        return has_trace && (!has_execution || trace_.wall_time <= execution_.wall_time);
      };
      const TfOp* const op = has_execution ? &journal_.op(execution_.type) : nullptr;
      if (op != nullptr && (op->kind == TfOp::kCalls || trace_is_next()))
        flow_.begin_call(eager_.origins_of_inputs(execution_));
      for (; trace_is_next() && !journal_.is_stopped(); has_trace = records_.next(trace_)) {
        add_trace();
        ++traces_;
        steps.traces.add(journal_.step);
      }
      if (op == nullptr) break;
      const std::optional<int64_t> step_of_call = journal_.step;
      add_execution(*op);
      ++executions_;
      // A call ends its step, whereas the first eager op after an update begins the next.
      steps.executions.add(op->kind == TfOp::kCalls ? step_of_call : journal_.step);
      has_execution = records_.next(execution_);
    }
    finish(damage);
  }

 private:
  Function& function(std::string_view id) {
    if (last_function_ == nullptr || id != last_function_id_) {
      const auto entry = functions_.try_emplace(std::string(id)).first;
      last_function_id_ = entry->first;
      last_function_ = &entry->second;
    }
    return *last_function_;
  }

  // A scan is how AutoGraph writes a loop over a data set.
  static bool is_stage(std::string_view name) {
    return name.starts_with("Dataset_") && !name.starts_with("Dataset_scan");
  }

  void add_graphs() {
    for (const DebuggedGraph& graph : definitions_.graphs) {
      // An outer graph is always defined first, which rules out cycles.
      const bool is_new = !functions_.contains(graph.id);
      const auto outer = functions_.find(graph.outer_id);
      if (!is_new) continue;
      Function& defined = function(graph.id);
      defined.name = graph.name;
      defined.traces_all_floats = true;
      defined.outer = outer != functions_.end() ? &outer->second : nullptr;
      defined.prepares_data =
          is_stage(graph.name) || (defined.outer != nullptr && defined.outer->prepares_data);
    }
    for (GraphOp op; definitions_.next(op);) {
      try {
        add_op(op);
      } catch (const std::exception& error) {
        definitions_.reject(SetFile::kGraphs, error.what());
      }
    }
    journal_.lost_records = definitions_.damage(SetFile::kGraphs).has_value();
  }

  void add_op(const GraphOp& op) {
    Function& graph = function(op.graph_id);
    Node& node = flow_.node(graph, op.name);
    flow_.define(node, journal_.op(op.type), frames_.find(op.frame_ids));
    // The program may give its own function such a name too. The first op is the nearest to the tracer.
    if (graph.nodes.size() == 1 && frames_.names_files(node.frames) && graph.prepares_data) {
      graph.prepares_data = frames_.runs_through(LibraryRole::kPipeline, node.frames) ||
                            (graph.outer != nullptr && graph.outer->prepares_data);
    }
    if (graph.outer != nullptr && !is_stage(graph.name)) graph.prepares_data = graph.outer->prepares_data;
    for (const std::string_view input : op.inputs) {
      const tf::TensorName source = tf::parse_tensor_name(input);
      flow_.connect(flow_.node(graph, source.node), static_cast<size_t>(source.slot), node);
    }
    if (node.op->kind != TfOp::kUpdates || std::exchange(graph.updates_weights, true)) return;
    for (Function* caller = &graph; caller->outer != nullptr;
         caller = static_cast<Function*>(caller->outer)) {
      caller->trains = true;
      training_functions_.insert(caller->name);
    }
  }

  void add_loss(std::string_view what) {
    journal_.add_gap(fmt::format("{}{}", what, kKeepAll), 1, true);
    has_loss_ = true;
  }

  // No record says that the buffer has overflowed, and what it dropped need leave no hole. But it is then
  // full.
  void look_for_full_buffer() {
    if (has_loss_ || std::max(traces_, executions_) != kDefaultCircularBufferSize) return;
    if (executions_ < traces_ && begins_with_call_ && untraced_calls_.empty()) return;
    add_loss("whatever came before the last 1,000 records, which fill the circular buffer");
  }

  // A frame is written once, for the first record that has it.
  void look_for_dropped_executions() try {
    frames_.find(execution_.decode_frame_ids());
    if (!frames_.has_orphan_before(execution_.wall_time) || definitions_.damage(SetFile::kGraphs)) return;
    add_loss("the eager ops and calls that the circular buffer dropped");
    journal_.step.reset();
    journal_.lost_records = true;
    eager_.first_kept_id = execution_.output_ids.empty() ? 1 : execution_.output_ids[0];
  } catch (const Error& error) {
    records_.reject(SetFile::kExecution, error.what());
  }

  void add_trace() try {
    seen_.read(trace_.mode, trace_.tensor, !journal_.wants_events());
    Function& graph = function(trace_.graph_id);
    Node& node = flow_.node(graph, trace_.op_name);
    if (graph.updates_weights && graph.outer != nullptr && trace_.slot == 0) {
      if (graph.first_traced == nullptr) graph.first_traced = &node;
      // One call may hold many steps.
      if (graph.first_traced == &node && std::exchange(stepping_, &graph) == &graph) next_step();
    }
    if (traces_ == 0)
      begins_with_call_ = node.inputs.empty() && graph.outer != nullptr && graph.outer->outer == nullptr;
    has_traces_ = has_traces_ || !graph.prepares_data;
    flow_.record(node, static_cast<size_t>(trace_.slot), seen_);
  } catch (const Error& error) {
    records_.reject(SetFile::kTraces, error.what());
  }

  void add_execution(const TfOp& op) try {
    if (op.kind != TfOp::kCalls) {
      const bool reads_data = op.kind == TfOp::kFeeds;
      return eager_.record(execution_, op,
                           {.possible = reads_data ? journal_.in_data_sets : Origins{},
                            .doubt = reads_data ? Inflow::kFromOutside : Inflow::kNone});
    }
    const bool has_values = std::any_of(execution_.tensors.begin(), execution_.tensors.end(),
                                        [](const tf::Tensor& tensor) { return tensor.type != 0; });
    const bool is_traced = std::exchange(has_traces_, false);
    const bool is_dropped = !is_traced && has_values;
    // A call that gives only integers may have no float op to trace, unless a later call shows one.
    if (traces_ == 0 && !has_values) untraced_calls_.emplace(execution_.type);
    if (is_traced && !has_loss_ && untraced_calls_.contains(execution_.type))
      add_loss("ops inside the first calls, which the circular buffer dropped");
    if (is_dropped && function_called(execution_.type).starts_with("__backward")) {
      journal_.add_gap("ops inside the gradient of a tf.function, which TensorFlow does not trace");
    } else if (is_dropped) {
      add_loss("ops inside calls that left no trace: XLA ran them, or a circular buffer dropped them");
      journal_.lost_records = true;
    }
    const Origins results = flow_.end_call();
    eager_.record(
        execution_, op,
        {.possible = results,
         .doubt = is_dropped || journal_.lost_records ? Inflow::kUnrecorded : Inflow::kFromOutside});
    stepping_ = nullptr;
    if (training_functions_.contains(function_called(execution_.type))) next_step();
  } catch (const Error& error) {
    records_.reject(SetFile::kExecution, error.what());
  }

  void next_step() {
    if (journal_.step) ++*journal_.step;
  }

  void finish(std::vector<Gap>& damage) {
    flow_.end_run(has_traces_);
    eager_.finish();
    progress_.steps = journal_.step.value_or(0);
    progress_.trains = progress_.steps > 0;
    look_for_full_buffer();
    journal_.finish();
    for (size_t index = 0; index < kSuffixes.size(); ++index) {
      const auto file = static_cast<SetFile>(index);
      const std::optional<Damage>& found = (file == SetFile::kGraphs ? definitions_ : records_).damage(file);
      // Only these two hold values.
      const bool holds_values = file == SetFile::kTraces || (file == SetFile::kExecution && is_first_);
      if (found && (is_first_ || holds_values)) damage.push_back({found->message, 1, holds_values});
    }
  }

  bool is_first_;
  V2Reader definitions_;
  V2Reader records_;
  DumpJournal journal_;
  Progress& progress_;
  Frames frames_{definitions_};
  Dataflow flow_{journal_, frames_};
  EagerFlow eager_{journal_, frames_};
  std::map<std::string, Function> functions_;
  std::set<std::string, std::less<>> training_functions_;
  std::string_view last_function_id_;
  Function* last_function_ = nullptr;
  const Function* stepping_ = nullptr;
  bool has_traces_ = false;  // since the last call's record
  bool has_loss_ = false;
  bool begins_with_call_ = false;  // the first trace is of an argument or a constant of an outermost function
  int64_t traces_ = 0;
  int64_t executions_ = 0;
  std::set<std::string, std::less<>> untraced_calls_;  // before the first trace, and with no float result
  BriefExecution execution_;
  GraphTrace trace_;
  Observation seen_;
};

}  // namespace

V2Survey survey_v2(const std::filesystem::path& path, const EventHandler* events) {
  V2Survey survey{{path}};
  Trace& trace = survey.trace;
  std::vector<FileSet> sets = find_file_sets(path);
  if (sets.empty()) throw Error(fmt::format("{}: not a tfdbg v2 dump", path.string()));
  const std::string run_id = sets.back().metadata.run_id;
  if (const auto others =
          std::erase_if(sets, [&](const FileSet& set) { return set.metadata.run_id != run_id; })) {
    trace.damage.push_back({"file sets of earlier runs in this folder; name a file of one to read it",
                            static_cast<int64_t>(others)});
  }
  for (const FileSet& set : sets) {
    const int64_t host = &set - sets.data();
    Journal& journal = trace.journals[fmt::format("tfdbg{:04}", host)];
    journal.process.rank = host;
    V2Import(sets[0], set, journal, events).run(trace.damage, survey.sets.emplace_back(SurveyedSet{set}));
  }
  return survey;
}

Trace import_v2(const std::filesystem::path& path, const EventHandler* events) {
  return survey_v2(path, events).trace;
}

}  // namespace whynan::tfdbg
