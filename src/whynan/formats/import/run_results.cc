#include "whynan/formats/import/run_results.h"

#include <fmt/core.h>

#include <algorithm>

namespace whynan::tfdbg {
namespace {

Node::Slot& slot_at(Edge output) { return output.node->output(output.slot); }

}  // namespace

void RunResults::Fetches::settle(uint64_t records_now) {
  if (count > 0) misses = records_now > records ? 0 : misses + 1;
  was_shut = was_shut || misses > 1;
  records = records_now;
}

void RunResults::fetch(Edge output) {
  Fetches& fetches = fetches_[output];
  fetches.settle(slot_at(output).value.id.version);
  ++fetches.count;
}

// Walks up to the nearest records, and looks for an op on the way that could have given birth. The graph does
// not say which ops are of floats: a record above them does, or else that a debug op was put on them.
bool RunResults::is_unchecked(Edge result, bool has_run) const {
  using Way = std::pair<Edge, bool>;  // and whether such an op has been passed
  std::vector<Way> ways{{result, false}};
  std::set<Way> seen;
  while (!ways.empty()) {
    const auto [edge, was_computed] = ways.back();
    ways.pop_back();
    const Node::Slot& slot = slot_at(edge);
    if (slot.value.id.version > 0) {
      if (was_computed && is_inexact(slot.value.dtype)) return true;
      continue;
    }
    const TfOp* op = edge.node->op;
    if (op == nullptr || slot.mutes_healthy || !seen.emplace(edge, was_computed).second) continue;
    if (op->kind != TfOp::kComputes && op->kind != TfOp::kForwards) continue;  // a branch may never have run
    const bool computes = !op->traits.is(op_flag::kMoves | op_flag::kCasts | op_flag::kDecides);
    if (computes && has_run && watched_.contains(edge)) return true;
    // What is below a cast or a decision may be of integers.
    const bool is_computed =
        (was_computed || computes) && !op->traits.is(op_flag::kCasts | op_flag::kDecides);
    for (size_t index = 0; index < edge.node->inputs.size(); ++index) {
      if (op->takes_floats_at(index) || (index == 0 && op->traits.is(op_flag::kDecides)))
        ways.emplace_back(edge.node->inputs[index], is_computed);
    }
  }
  return false;
}

// The ops that write to a variable, among all that the runs needed.
std::vector<Node*> RunResults::writers() const {
  std::set<Node*> needed;
  std::vector<Node*> pending(targets_.begin(), targets_.end());
  for (const auto& [output, fetches] : fetches_) pending.push_back(output.node);
  std::vector<Node*> found;
  while (!pending.empty()) {
    Node* node = pending.back();
    pending.pop_back();
    if (node->op == nullptr || !needed.insert(node).second) continue;
    if (node->op->kind == TfOp::kUpdates || node->op->kind == TfOp::kAssigns) found.push_back(node);
    for (const Edge input : node->inputs) pending.push_back(input.node);
    if (const auto controls = control_inputs_.find(node); controls != control_inputs_.end())
      pending.insert(pending.end(), controls->second.begin(), controls->second.end());
  }
  return found;
}

void RunResults::add_gaps(DumpJournal& journal) const {
  std::set<std::string> names;
  for (auto [output, fetches] : fetches_) {
    const Node::Slot& slot = slot_at(output);
    const uint64_t records = slot.value.id.version;
    fetches.settle(records);
    // Runs that overlap have all their records, though not each in its turn.
    const bool has_holes = records > 0 && records < fetches.count && fetches.was_shut && !slot.mutes_healthy;
    if (has_holes || is_unchecked(output, true)) names.insert(output.node->name);
  }
  for (const Node* writer : writers()) {
    if (writer->last_run > 0 || writer->inputs.empty()) continue;
    const auto is_missing = [&](Edge input) { return is_unchecked(input, false); };
    if (std::any_of(writer->inputs.begin() + 1, writer->inputs.end(), is_missing)) names.insert(writer->name);
  }
  if (names.empty()) return;
  journal.add_gap(fmt::format("results that were not recorded in every run, such as {}; watch them from the "
                              "first run on, with their gates open",
                              *names.begin()),
                  std::ssize(names), true);
}

}  // namespace whynan::tfdbg
