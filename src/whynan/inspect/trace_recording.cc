#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "whynan/blame/rounding.h"
#include "whynan/inspect/producers.h"
#include "whynan/inspect/recording.h"

namespace whynan::inspect {
namespace {

// Each site is a node, and the edges follow from the ids of the values.
class TraceRecording final : public Recording {
 public:
  explicit TraceRecording(const std::filesystem::path& folder) : trace_(read_trace(folder)) {
    note_gaps(trace_);
    for (const auto& [process, journal] : trace_.journals) {
      // A name's suffix follows the order in which the ops first ran.
      std::vector<uint32_t> sites;
      for (const auto& [id, site] : journal.sites) sites.push_back(id);
      std::sort(sites.begin(), sites.end());
      for (const uint32_t id : sites) node_of(journal, id);
    }
  }

  [[nodiscard]] std::string_view kind() const override { return "trace"; }
  [[nodiscard]] std::vector<ModuleError> module_errors() const override {
    return whynan::module_errors(trace_);
  }

  void offer_entries(const Chooser& choose, const Visitor& visit) override {
    int64_t number = 0;
    read([&](const Journal& journal, const Event& event) {
      Entry entry{.node = node_of(journal, event.site)};
      if (journal.progress.trains) entry.step = event.step;
      for (const Output& output : event.outputs) {
        entry.number = number++;
        const Want want = choose(entry);
        if (want == Want::kStop) return false;
        if (want == Want::kRead)
          visit(entry,
                {summary_of(tfdbg::Reading{output.dtype, output.shape, output.health, output.flagged})});
        ++entry.slot;
      }
      return true;
    });
  }

  const NodeGraph& wired_graph() override {
    if (std::exchange(is_wired_, true)) return graph_;
    Producers producers;
    const Journal* process = nullptr;
    read([&](const Journal& journal, const Event& event) {
      if (std::exchange(process, &journal) != &journal) producers = {};
      const NodeId node = node_of(journal, event.site);
      for (int position = 0; position < std::ssize(event.inputs); ++position)
        graph_.connect(producers.read(event.inputs[position], node, position));
      for (int slot = 0; slot < std::ssize(event.outputs); ++slot)
        producers.write(event.outputs[slot].value, node, slot);
      may_have_missed_ = may_have_missed_ || producers.may_have_missed();
      return true;
    });
    if (may_have_missed_) note(Producers::kForgetfulNote);
    return graph_;
  }

  std::string check_order() override { return "nothing to check: a trace's graph is made from its order"; }

 private:
  void read(const EventHandler& handle) {
    trace_.damage.clear();  // each pass meets it again
    read_all_events(trace_, handle);
    note_gaps(trace_);
  }

  NodeId node_of(const Journal& journal, uint32_t site_id) {
    const auto [known, is_new] = nodes_[&journal].try_emplace(site_id);
    if (!is_new) return known->second;
    const Site& site = journal.site(site_id);
    const Stack& stack = journal.stack_of(site_id);
    std::string op = site.op.empty() ? std::string(kUnknownOp) : site.op;
    if (!site.inner_op.empty()) op += "_backward/" + site.inner_op;
    std::string scope = journal.process.rank != 0 ? fmt::format("rank{}/", journal.process.rank) : "";
    if (journal.process.forked) scope += "worker/";
    if (!stack.name.empty()) scope += stack.name + "/";
    return known->second = graph_.add(scope + op, op, &stack);
  }

  Trace trace_;
  std::map<const Journal*, std::unordered_map<uint32_t, NodeId>> nodes_;
  bool is_wired_ = false;
  bool may_have_missed_ = false;
};

}  // namespace

std::unique_ptr<Recording> open_stored_trace(const std::filesystem::path& folder) {
  return std::make_unique<TraceRecording>(folder);
}

}  // namespace whynan::inspect
