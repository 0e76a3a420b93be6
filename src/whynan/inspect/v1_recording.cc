#include <fmt/core.h>

#include "whynan/blame/phrases.h"
#include "whynan/formats/tensorflow/graph_def.h"
#include "whynan/formats/tfdbg/v1_dump.h"
#include "whynan/inspect/v1_order.h"
#include "whynan/inspect/v1_summary.h"

namespace whynan::inspect {
namespace {

bool is_instrument(std::string_view node) {
  return node.starts_with("__copy_") || node.starts_with("__dbg_");
}

// The names of debug nodes have a colon in them, and only their first output is ever read.
tf::TensorName tensor_of_input(std::string_view input) {
  return input.starts_with("__dbg_") ? tf::TensorName{std::string(input)} : tf::parse_tensor_name(input);
}

class V1Recording final : public Recording {
 public:
  explicit V1Recording(const std::filesystem::path& root) : dump_(tfdbg::read_v1_dump(root)) {
    for (const Damage& damage : dump_.damage) note("not read: " + damage.message);
    for (const tfdbg::DumpedGraph& graph : dump_.graphs) add_graph(graph);
    for (const auto& [rendezvous, receiver] : receivers_) {
      if (senders_.contains(rendezvous)) graph_.connect({senders_[rendezvous], 0, receiver, 0});
    }
    for (const tfdbg::DumpedTensor& tensor : dump_.tensors) {
      Node& node = graph_[nodes_.emplace_back(graph_.named(tensor.key.node))];
      if (node.device.empty()) node.device = tensor.key.device;
    }
    if (dump_.graphs.empty()) note("the dump holds no graph, so op types, inputs and consumers are unknown");
    if (tfdbg::is_v1_dump(tfdbg::client_folder(root, 1)))
      note("this is client 0 alone; the others are in the folders client-N");
    if (!irregular_.muted.empty()) note("some tensors were dumped only when they were not healthy");
  }

  [[nodiscard]] std::string_view kind() const override { return "tfdbg1"; }

  void offer_entries(const Chooser& choose, const Visitor& visit) override {
    int64_t runs_begun = 0;
    for (int64_t number = 0; number < std::ssize(dump_.tensors); ++number) {
      const tfdbg::DumpedTensor& dumped = dump_.tensors[number];
      while (runs_begun < std::ssize(dump_.runs) && dump_.runs[runs_begun].time <= dumped.time) ++runs_begun;
      const tfdbg::WatchKey& key = dumped.key;
      Entry entry{number, nodes_[number], key.slot, key.debug_op, key.device};
      entry.time = dumped.time;
      entry.has_elements = key.debug_op.starts_with("DebugIdentity");
      if (runs_begun > 0) {
        entry.run = runs_begun - 1;
        if (const int64_t step = dump_.runs[runs_begun - 1].global_step; step >= 0) entry.step = step;
      }
      const Want want = choose(entry);
      if (want == Want::kStop) return;
      if (want == Want::kRead) read(dumped, entry, visit);
    }
  }

  std::string check_order() override {
    if (devices_with_graphs_.empty()) return "nothing to check: the dump holds no graph";
    for (size_t index = 0; index < nodes_.size(); ++index) {
      const tfdbg::DumpedTensor& tensor = dump_.tensors[index];
      if (graph_[nodes_[index]].op.empty() && devices_with_graphs_.contains(tensor.key.device) &&
          !lacks_a_graph_)
        throw Error(
            fmt::format("{}: no graph of the dump has the node {}", tensor.file.string(), tensor.key.node));
    }
    check_v1_order(*this, irregular_);
    return fmt::format("the order of {} agrees with the graph", counted(std::ssize(nodes_), "tensor"));
  }

 private:
  void add_graph(const tfdbg::DumpedGraph& graph) try {
    const std::vector<tf::NodeOutline> outlines = tf::outline_of(graph.graph_def);
    std::unordered_map<std::string_view, std::string_view> instrument_inputs;
    std::set<Watch> watches;
    for (const tf::NodeOutline& outline : outlines) {
      if (is_instrument(outline.name) && !outline.inputs.empty())
        instrument_inputs[outline.name] = outline.inputs[0];
      if (outline.op.starts_with("Debug") && !outline.tensor_name.empty()) add_watch(outline, watches);
    }
    for (const tf::NodeOutline& outline : outlines) {
      if (!is_instrument(outline.name)) add_node(outline, graph.device, instrument_inputs);
    }
    devices_with_graphs_.insert(graph.device);
  } catch (const std::exception& error) {
    note(fmt::format("not read: {}: {}", graph.file.string(), error.what()));
    lacks_a_graph_ = true;
  }

  void add_watch(const tf::NodeOutline& outline, std::set<Watch>& watches) {
    const tf::TensorName watched = tf::parse_tensor_name(outline.tensor_name);
    const Watch watch{graph_.named(watched.node), watched.slot, outline.op};
    if (!watches.insert(watch).second) irregular_.doubled.insert(watch);
    if (outline.mute_if_healthy) irregular_.muted.insert(watch);
    // Nothing says which watch left which file, so the narrowest bounds count.
    Bounds& bounds =
        bounds_.try_emplace(watch, Bounds{outline.lower_bound, outline.upper_bound}).first->second;
    bounds = {std::max(bounds.lower, outline.lower_bound), std::min(bounds.upper, outline.upper_bound)};
  }

  void add_node(const tf::NodeOutline& outline, const std::string& device,
                const std::unordered_map<std::string_view, std::string_view>& instrument_inputs) {
    const NodeId id = graph_.named(outline.name);
    graph_[id].op = outline.op;
    graph_[id].device = device;
    if (outline.op.ends_with("Send")) senders_[outline.tensor_name] = id;
    if (outline.op.ends_with("Recv")) receivers_[outline.tensor_name] = id;
    int position = 0;
    for (std::string_view input : outline.inputs) {
      if (input.starts_with('^')) {
        if (!is_instrument(input.substr(1))) graph_.connect({graph_.named(input.substr(1)), 0, id, kControl});
        continue;
      }
      // A debug node reads a copy, which reads the tensor.
      for (int hop = 0; hop < 2 && is_instrument(input); ++hop) {
        const auto behind = instrument_inputs.find(tensor_of_input(input).node);
        if (behind != instrument_inputs.end()) input = behind->second;
      }
      const tf::TensorName source = tensor_of_input(input);
      graph_.connect({graph_.named(source.node), source.slot, id, position++});
    }
  }

  [[nodiscard]] Summary summarise(const Entry& entry, const tf::Tensor& stored) const {
    if (entry.has_elements) return summary_of(stored);
    if (entry.debug_op == "DebugNanCount") return summary_of_nan_count(stored);
    if (entry.debug_op != "DebugNumericSummary") return {.note = "whynan does not know this debug op"};
    const auto bounds = bounds_.find({entry.node, entry.slot, std::string(entry.debug_op)});
    return summary_of_vector(stored, bounds != bounds_.end() ? &bounds->second : nullptr);
  }

  void read(const tfdbg::DumpedTensor& dumped, const Entry& entry, const Visitor& visit) try {
    dumped.read([&](const tf::Tensor& stored) { visit(entry, {summarise(entry, stored), &stored}); });
  } catch (const Error& error) {
    note(fmt::format("not read: {}", error.what()));
    visit(entry, Contents::damaged(error.what()));
  }

  tfdbg::V1Dump dump_;
  std::vector<NodeId> nodes_;  // of each tensor
  std::set<std::string> devices_with_graphs_;
  bool lacks_a_graph_ = !dump_.damage.empty();
  std::map<std::string, NodeId> senders_;
  std::map<std::string, NodeId> receivers_;
  std::map<Watch, Bounds> bounds_;
  IrregularWatches irregular_;
};

}  // namespace

std::unique_ptr<Recording> open_v1_dump(const std::filesystem::path& root) {
  return std::make_unique<V1Recording>(root);
}

}  // namespace whynan::inspect
