#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "whynan/formats/import/dataflow.h"
#include "whynan/formats/import/import.h"
#include "whynan/formats/tensorflow/graph_def.h"
#include "whynan/formats/tfdbg/v1_dump.h"

namespace whynan::tfdbg {
namespace {

// Of several debug ops on one tensor, only the one that says most is read.
int worth_of(std::string_view debug_op) {
  return debug_op.starts_with("DebugIdentity") ? 3
         : debug_op == "DebugNumericSummary"   ? 2
         : debug_op == "DebugNanCount"         ? 1
                                               : 0;
}

class V1Import {
 public:
  V1Import(Trace& trace, const EventHandler* events)
      : trace_(trace), dump_(read_v1_dump(trace.folder)), journal_(trace.journals["tfdbg"], events) {}

  void run() {
    for (const Damage& damage : dump_.damage) trace_.damage.push_back({damage.message, 1, true});
    add_graphs();
    std::map<std::pair<std::string, int>, int> worth;
    for (const DumpedTensor& tensor : dump_.tensors) {
      int& best = worth[{tensor.key.node, tensor.key.slot}];
      best = std::max(best, worth_of(tensor.key.debug_op));
    }
    auto next_run = dump_.runs.begin();
    for (const DumpedTensor& tensor : dump_.tensors) {
      if (journal_.is_stopped()) break;
      for (; next_run != dump_.runs.end() && next_run->time <= tensor.time; ++next_run) begin_run(*next_run);
      const int own = worth_of(tensor.key.debug_op);
      if (own > 0 && own == worth[{tensor.key.node, tensor.key.slot}]) add_tensor(tensor);
    }
    flow_.end_run();
    journal_.finish();
  }

 private:
  struct Bounds {
    float lower, upper;
  };

  Edge output_named(std::string_view name) {
    const tf::TensorName parsed = tf::parse_tensor_name(name);
    return {&flow_.node(graph_, parsed.node), static_cast<size_t>(parsed.slot)};
  }

  void add_graphs() {
    for (const DumpedGraph& graph : dump_.graphs) {
      try {
        for (const tf::NodeOutline& outline : tf::outline_of(graph.graph_def)) add_node(outline);
      } catch (const std::exception& error) {
        trace_.damage.push_back({fmt::format("{} from byte 0: {}", graph.file.string(), error.what()), 1});
      }
    }
    for (const auto& [rendezvous, receiver] : receivers_) {
      if (senders_.contains(rendezvous)) flow_.connect(*senders_[rendezvous], 0, *receiver);
    }
  }

  void add_node(const tf::NodeOutline& outline) {
    if (outline.op == "DebugNumericSummary" && !outline.tensor_name.empty()) {
      const Edge watched = output_named(outline.tensor_name);
      watched.node->output(watched.slot).mutes_healthy = outline.mute_if_healthy;
      bounds_[watched] = {outline.lower_bound, outline.upper_bound};
    }
    Node& node = flow_.node(graph_, outline.name);
    node.op = &journal_.op(outline.op);
    if (outline.op.ends_with("Send")) senders_[outline.tensor_name] = &node;
    if (outline.op.ends_with("Recv")) receivers_[outline.tensor_name] = &node;
    // Each run's graph has the node again, perhaps with a feed in the place of an input.
    const std::vector<Edge> known = node.inputs;
    for (const std::string& input : outline.inputs) {
      if (input.starts_with('^')) continue;
      const Edge source = output_named(input);
      if (std::find(known.begin(), known.end(), source) == known.end())
        flow_.connect(*source.node, source.slot, node);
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
      } catch (const std::exception& error) {
        trace_.damage.push_back(
            {fmt::format("{}: in a run's metadata: {}", trace_.folder.string(), error.what()), 1});
      }
    }
    journal_.step = run.global_step >= 0 ? std::optional(run.global_step) : std::nullopt;
    Progress& progress = trace_.journals.begin()->second.progress;
    progress.trains = journal_.step.has_value();
    progress.steps += progress.trains ? 1 : 0;
  }

  // Finite values beyond a bound were counted as infinite, and then hide any true infinity.
  void discount_bounds(Edge output, Health& health) {
    const auto found = bounds_.find(output);
    const bool is_known = found != bounds_.end();
    const bool cut_below = is_known ? std::isfinite(found->second.lower) && health.min <= found->second.lower
                                    : health.min < 0 && health.negative == 0;
    const bool cut_above = is_known ? std::isfinite(found->second.upper) && health.max >= found->second.upper
                                    : health.max > 0 && health.positive == 0;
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
        if (worth == 1) journal_.add_gap("infinities in tensors of which only the NaN count was dumped");
        flow_.record(node, slot, seen);
      });
    } catch (const Error& error) {
      trace_.damage.push_back({error.what(), 1, true});
      if (slot < node.outputs.size())
        node.outputs[slot].sequence = 0;  // or its last value would stand in for it
    }
  }

  Trace& trace_;
  V1Dump dump_;
  DumpJournal journal_;
  Frames frames_;
  Dataflow flow_{journal_, frames_};
  DumpedFunction graph_;
  std::map<std::string, Node*> senders_;
  std::map<std::string, Node*> receivers_;
  std::map<Edge, Bounds> bounds_;
  std::vector<Edge> fetched_;
};

}  // namespace

Trace import_v1(const std::filesystem::path& root, const EventHandler* events) {
  Trace trace{root};
  V1Import(trace, events).run();
  return trace;
}

}  // namespace whynan::tfdbg
