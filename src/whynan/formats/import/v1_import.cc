#include "whynan/formats/import/v1_import.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "whynan/formats/import/dataflow.h"
#include "whynan/formats/import/import.h"
#include "whynan/formats/import/run_results.h"
#include "whynan/formats/tensorflow/graph_def.h"
#include "whynan/trace/sinks.h"

namespace whynan::tfdbg {
namespace {

// Of several debug ops on one tensor, only the one that says most is read.
int worth_of(std::string_view debug_op) {
  return debug_op.starts_with("DebugIdentity") ? 3
         : debug_op == "DebugNumericSummary"   ? 2
         : debug_op == "DebugNanCount"         ? 1
                                               : 0;
}

}  // namespace

class V1Import {
 public:
  V1Import(Trace& trace, std::filesystem::path folder, int64_t rank, const EventHandler* events)
      : trace_(trace),
        folder_(std::move(folder)),
        records_(trace.journals[rank == 0 ? "tfdbg" : fmt::format("tfdbg-{:06}", rank)]),
        journal_(records_, events) {
    records_.process.rank = rank;
  }

  // Returns whether the handler of events wants more.
  bool read_whole_dump() {
    const V1Dump dump = read_v1_dump(folder_);
    for (const Damage& damage : dump.damage) trace_.damage.push_back({damage.message, 1, true});
    read_code();
    add_graphs(dump.graphs);
    note_worth(dump.tensors);
    auto next_run = dump.runs.begin();
    for (const DumpedTensor& tensor : dump.tensors) {
      if (journal_.is_stopped()) break;
      for (; next_run != dump.runs.end() && next_run->time <= tensor.time; ++next_run) begin_run(*next_run);
      add_if_best(tensor);
    }
    end_run();
    results_.add_gaps(journal_);
    journal_.finish();
    return !journal_.is_stopped();
  }

  // The set only grows, so the frames that nodes already have stay valid.
  void read_code() {
    const std::vector<FileSet> sets = find_file_sets(folder_ / kCodeFolder);
    if (sets.empty()) return;
    frames_ = Frames(code_.emplace(sets.front()));
    for (GraphOp op; code_->next(op);) frames_by_node_[std::string(op.name)] = frames_.find(op.frame_ids);
  }

  void add_graphs(std::span<const DumpedGraph> graphs) {
    for (const DumpedGraph& graph : graphs) {
      try {
        for (const tf::NodeOutline& outline : tf::outline_of(graph.graph_def)) add_node(outline);
      } catch (const std::exception& error) {
        trace_.damage.push_back({fmt::format("{} from byte 0: {}", graph.file.string(), error.what()), 1});
      }
    }
    for (const auto& [rendezvous, receiver] : std::exchange(receivers_, {})) {
      if (senders_.contains(rendezvous)) flow_.connect(*senders_[rendezvous], 0, *receiver);
    }
  }

  void begin_run(const CoreMetadata& run) {
    flow_.end_run();
    for (const Edge output : std::exchange(fetched_, {})) output.node->output(output.slot).fetched = false;
    for (const std::string& name : run.output_names) {
      try {
        const Edge output = output_named(name);
        output.node->output(output.slot).fetched = true;
        fetched_.push_back(output);
        results_.fetch(output);
      } catch (const std::exception& error) {
        trace_.damage.push_back(
            {fmt::format("{}: in a run's metadata: {}", folder_.string(), error.what()), 1});
      }
    }
    for (const std::string& name : run.target_nodes) results_.target(flow_.node(graph_, name));
    journal_.step = run.global_step >= 0 ? std::optional(run.global_step) : std::nullopt;
    Progress& progress = records_.progress;
    progress.trains = journal_.step.has_value();
    progress.steps += progress.trains ? 1 : 0;
  }

  void add_tensors(std::span<const DumpedTensor> tensors) {
    note_worth(tensors);
    for (const DumpedTensor& tensor : tensors) add_if_best(tensor);
  }

  void end_run() { flow_.end_run(); }
  [[nodiscard]] size_t sink_count() const { return std::ranges::count_if(records_.sinks, may_be_harm); }

  // The trace as it would be if the dump ended here.
  Trace snapshot() {
    Journal unfinished = records_;
    journal_.finish();
    Trace trace = trace_;
    records_ = std::move(unfinished);
    return trace;
  }

 private:
  Edge output_named(std::string_view name) {
    const tf::TensorName parsed = tf::parse_tensor_name(name);
    return {&flow_.node(graph_, parsed.node), static_cast<size_t>(parsed.slot)};
  }

  void note_worth(std::span<const DumpedTensor> tensors) {
    for (const DumpedTensor& tensor : tensors) {
      int& best = worth_[{tensor.key.node, tensor.key.slot}];
      best = std::max(best, worth_of(tensor.key.debug_op));
    }
  }

  void add_if_best(const DumpedTensor& tensor) {
    const int own = worth_of(tensor.key.debug_op);
    if (own > 0 && own == worth_[{tensor.key.node, tensor.key.slot}]) add_tensor(tensor);
  }

  void add_node(const tf::NodeOutline& outline) {
    if (outline.op == "DebugNumericSummary" && !outline.tensor_name.empty()) {
      const Edge watched = output_named(outline.tensor_name);
      watched.node->output(watched.slot).mutes_healthy = outline.mute_if_healthy;
      bounds_[watched] = {outline.lower_bound, outline.upper_bound};
    }
    if (outline.op.starts_with("Debug") && !outline.tensor_name.empty())
      results_.watch(output_named(outline.tensor_name));
    Node& node = flow_.node(graph_, outline.name);
    const auto code = frames_by_node_.find(outline.name);
    flow_.define(node, journal_.op(outline.op), code != frames_by_node_.end() ? code->second : node.frames);
    if (outline.op.ends_with("Send")) senders_[outline.tensor_name] = &node;
    if (outline.op.ends_with("Recv")) receivers_[outline.tensor_name] = &node;
    // Each run's graph has the node again, perhaps with a feed in the place of an input.
    const std::vector<Edge> known = node.inputs;
    for (const std::string& input : outline.inputs) {
      if (input.starts_with('^')) {
        results_.add_control_input(node, flow_.node(graph_, std::string_view(input).substr(1)));
        continue;
      }
      const Edge source = output_named(input);
      if (std::find(known.begin(), known.end(), source) == known.end())
        flow_.connect(*source.node, source.slot, node);
    }
  }

  // Finite values beyond a bound were counted as infinite, and then hide any true infinity.
  void discount_bounds(Edge output, Health& health) {
    const auto found = bounds_.find(output);
    const auto [cut_below, cut_above] =
        passed_bounds(health, found != bounds_.end() ? &found->second : nullptr);
    if (!cut_below && !cut_above) return;
    health.known &= ~(Health::kNonFiniteCounts | Health::kSignCounts | Health::kMoments);
    health.has_neg_inf = health.has_neg_inf && !cut_below;
    health.has_pos_inf = health.has_pos_inf && !cut_above;
    journal_.add_gap("infinities in tensors that passed a summary's bounds");
  }

  void add_tensor(const DumpedTensor& dumped) {
    Node& node = flow_.node(graph_, dumped.key.node);
    const auto slot = static_cast<size_t>(dumped.key.slot);
    try {
      dumped.read([&](const tf::Tensor& tensor) {
        const int worth = worth_of(dumped.key.debug_op);
        Observation seen = worth == 3
                               ? Observation::of_tensor(tensor)
                               : Observation{worth == 2 ? read_v1_summary(tensor) : read_nan_count(tensor)};
        if (worth == 2) discount_bounds({&node, slot}, seen.reading.health);
        if (worth == 1) {
          journal_.add_gap(
              "infinities in tensors of which only the NaN count was dumped; use DebugNumericSummary", 1,
              true);
        }
        flow_.record(node, slot, seen);
      });
    } catch (const Error& error) {
      trace_.damage.push_back({error.what(), 1, true});
      if (slot < node.outputs.size())
        node.outputs[slot].sequence = 0;  // or its last value would stand in for it
    }
  }

  Trace& trace_;
  std::filesystem::path folder_;
  Journal& records_;
  DumpJournal journal_;
  std::optional<V2Reader> code_;
  std::unordered_map<std::string, FrameList> frames_by_node_;
  Frames frames_;
  Dataflow flow_{journal_, frames_};
  DumpedFunction graph_;
  std::map<std::string, Node*> senders_;
  std::map<std::string, Node*> receivers_;
  std::map<Edge, Bounds> bounds_;
  std::map<std::pair<std::string, int>, int> worth_;
  std::vector<Edge> fetched_;
  RunResults results_;
};

GrowingDump::GrowingDump(const std::filesystem::path& folder, int64_t rank)
    : trace_{folder}, import_(std::make_unique<V1Import>(trace_, folder, rank, nullptr)) {
  trace_.replay = [](const EventHandler&) {};  // marks it as an import, which has no files of events
}

GrowingDump::~GrowingDump() = default;

void GrowingDump::read_code() { import_->read_code(); }
void GrowingDump::add_graphs(std::span<const DumpedGraph> graphs) { import_->add_graphs(graphs); }
void GrowingDump::begin_run(const CoreMetadata& run) { import_->begin_run(run); }
void GrowingDump::add_tensors(std::span<const DumpedTensor> tensors) { import_->add_tensors(tensors); }
void GrowingDump::end_run() { import_->end_run(); }

std::optional<Trace> GrowingDump::trace_if_new_harm() {
  const size_t sinks = import_->sink_count();
  return std::exchange(sinks_told_, sinks) == sinks ? std::nullopt : std::optional(import_->snapshot());
}

Trace import_v1(const std::filesystem::path& root, const EventHandler* events) {
  Trace trace{root};
  int64_t client = 0;
  while (V1Import(trace, client_folder(root, client), client, events).read_whole_dump()) {
    if (!is_v1_dump(client_folder(root, ++client))) break;
  }
  return trace;
}

}  // namespace whynan::tfdbg
