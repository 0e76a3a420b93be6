#include "whynan/formats/import/dataflow.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <unordered_set>
#include <utility>

#include "whynan/base/error.h"
#include "whynan/base/words.h"

namespace whynan::tfdbg {
namespace {

constexpr size_t kMaxSlots = 1 << 16;
// One mention of a high slot takes memory for all below it.
constexpr size_t kUsualSlots = 8;
constexpr size_t kMaxSkippedSlots = 1 << 20;
constexpr size_t kMaxNodesToForwardOp = 64;

bool is(const Node& node, TfOp::Kind kind) { return node.op != nullptr && node.op->kind == kind; }
bool passes_on(const Node& node) {
  return is(node, TfOp::kForwards) || is(node, TfOp::kBranches) || is(node, TfOp::kEntersLoop);
}

// The name that the user gave, where the runtime has put a node of its own in that one's place.
std::string own_name(const Node& node) {
  if (node.name.starts_with("__copy_") && !node.inputs.empty()) return node.inputs[0].node->name;
  if (!node.name.starts_with("_arg_")) return node.name;
  const size_t end = node.name.rfind('_', node.name.rfind('_') - 1);
  return end > 5 && end != std::string::npos ? node.name.substr(5, end - 5) : node.name;
}

Node* update_of(const Node& read) {
  if (read.inputs.empty()) return nullptr;
  for (const Edge user : read.inputs[0].node->output(read.inputs[0].slot).users) {
    if (is(*user.node, TfOp::kUpdates)) return user.node;
  }
  return nullptr;
}

// Calls visit(user) for each user of the output, and for the users of those for which it returns true.
template <class Visit>
void walk_users(Edge output, Visit visit) {
  std::vector<Edge> pending = output.node->output(output.slot).users;
  std::unordered_set<const Node*> passed;
  while (!pending.empty()) {
    const Edge user = pending.back();
    pending.pop_back();
    if (!visit(user) || !passed.insert(user.node).second) continue;
    for (const Node::Slot& slot : user.node->outputs)
      pending.insert(pending.end(), slot.users.begin(), slot.users.end());
  }
}

// Whether an op that computes with the value, or filters by it, has run since it was made.
bool was_used(Edge output, bool in_forward_pass) {
  const Node::Slot& slot = output.node->output(output.slot);
  bool used = false;
  walk_users(output, [&](Edge user) {
    const Node& node = *user.node;
    if (in_forward_pass && node.is_gradient) return false;
    if (is(node, TfOp::kDescribes)) {
      used = used || (node.op->traits.is(op_flag::kCompares) && slot.value.health.count > 1);
      return false;
    }
    const bool has_run =
        node.last_run > slot.sequence || (!node.outputs.empty() && node.outputs[0].mutes_healthy);
    used = used || (has_run && !passes_on(node));
    return !used;
  });
  return used;
}

}  // namespace

Node::Slot& Node::output(size_t slot) {
  if (slot >= kMaxSlots)
    throw Error(fmt::format("{} has the absurd output slot {}", name, static_cast<int64_t>(slot)));
  if (slot < outputs.size()) return outputs[slot];
  const size_t skipped = slot - std::min(slot, outputs.size() + kUsualSlots);
  if (skipped > kMaxSkippedSlots - *skipped_slots)
    throw Error(
        fmt::format("the nodes are past the limit of {} outputs that nothing names", kMaxSkippedSlots));
  *skipped_slots += skipped;
  outputs.resize(slot + 1);
  return outputs[slot];
}

Node& Dataflow::node(DumpedFunction& graph, std::string_view name) {
  if (const auto known = graph.nodes.find(name); known != graph.nodes.end()) return *known->second;
  Node& node = nodes_.emplace_back(Node{.name = std::string(name),
                                        .graph = &graph,
                                        .is_gradient = is_gradient_name(name, false),
                                        .skipped_slots = &skipped_slots_});
  return *(graph.nodes[node.name] = &node);
}

void Dataflow::define(Node& node, const TfOp& op, FrameList frames) {
  node.op = &op;
  node.frames = std::move(frames);
  // The program may give any name to any op, so the stack decides where there is one.
  const bool adds_or_fills =
      op.kind != TfOp::kComputes || is_one_of(op.name, {"add_n", "full", "zeros_like"});
  node.is_gradient = !frames_.names_files(node.frames)
                         ? is_gradient_name(node.name, adds_or_fills)
                         : frames_.runs_through(LibraryRole::kEngine, node.frames) ||
                               frames_.runs_through(LibraryRole::kDerivative, node.frames);
}

void Dataflow::connect(Node& from, size_t slot, Node& to) {
  from.output(slot).users.push_back({&to, to.inputs.size()});
  to.inputs.push_back({&from, slot});
}

// A gradient op reads the inputs or the output of the op that it is the derivative of, if not at first hand.
Node* Dataflow::forward_op_of(Node& gradient, const std::string& op) {
  if (const auto named = gradient.graph->nodes.find(differentiated_node(gradient.name));
      named != gradient.graph->nodes.end()) {
    return named->second;
  }
  const auto fits = [&](const Node& node) {
    return node.op != nullptr && node.op->name == op && !node.is_gradient;
  };
  std::vector<Edge> nearest = gradient.inputs;
  for (size_t index = 0; index < std::min(nearest.size(), kMaxNodesToForwardOp); ++index) {
    Node& source = *nearest[index].node;
    if (source.is_gradient) {
      nearest.insert(nearest.end(), source.inputs.begin(), source.inputs.end());
      continue;
    }
    if (fits(source)) return &source;
    for (const Edge user : source.output(nearest[index].slot).users) {
      if (fits(*user.node)) return user.node;
    }
  }
  return nullptr;
}

uint32_t Dataflow::stack_of(Node& node) {
  if (node.stack != 0) return node.stack;
  Stack stack = frames_.stack(node.frames);
  stack.name = own_name(node);
  return node.stack = journal_.add_stack(std::move(stack));
}

uint32_t Dataflow::site_of(Node& node) {
  if (node.site != 0) return node.site;
  Site site{.stack = stack_of(node), .op = node.op != nullptr ? node.op->name : std::string(kUnknownOp)};
  const Stack& stack = journal_.journal().stacks.at(site.stack);
  if (stack.role == Role::kOptimizer || is(node, TfOp::kUpdates)) site.phase = Phase::kOptimizer;
  if (node.is_gradient || stack.role == Role::kEngine) {
    site.phase = Phase::kBackward;
    Node* forward = forward_op_of(node, journal_.op(differentiated_type(stack)).name);
    if (forward != nullptr && forward->op != nullptr) {
      site.inner_op = std::exchange(site.op, forward->op->name);
      site.stack = stack_of(*forward);
    }
  }
  return node.site = journal_.add_site(std::move(site));
}

Origins Dataflow::from_other_graphs() const {
  Origins origins = handed_over_;
  for (const ValueClass kind : kBadClasses) {
    if (!origins[kind]) origins[kind] = recent_[kind] ? recent_[kind] : arguments_[kind];
  }
  return origins;
}

// What reaches a node's output by other ways than its inputs.
Inflow Dataflow::own_inflow(Node& node) {
  Inflow inflow;
  if (node.op == nullptr) return {.possible = recent_, .doubt = Inflow::kUnrecorded};
  if (is(node, TfOp::kReadsVariable)) {
    inflow = {.possible = journal_.in_variables,
              .doubt = journal_.lost_records ? Inflow::kUnrecorded : Inflow::kFromOutside};
  } else if (is(node, TfOp::kFeeds)) {
    const bool is_argument =
        node.inputs.empty() && node.graph->outer != nullptr && node.graph->outer->outer != nullptr;
    inflow = {.doubt = is_argument ? Inflow::kFromCaller : Inflow::kFromOutside};
    // An iterator has an input, and an argument has none.
    if (node.graph->prepares_data || !node.inputs.empty()) {
      inflow.possible = journal_.in_data_sets;
    } else if (node.graph->outer != nullptr) {
      inflow.possible = is_argument ? from_other_graphs() : arguments_;
    }
  } else if (is(node, TfOp::kCalls) || is(node, TfOp::kStores)) {
    inflow.possible = node.graph->prepares_data ? journal_.in_data_sets : from_other_graphs();
  } else if (is(node, TfOp::kConstant)) {
    inflow.doubt = Inflow::kFromOutside;
  }
  if (inflow.doubt != Inflow::kNone) inflow.entry = site_of(node);
  return inflow;
}

// Walks up from an input to the nearest records.
Inflow Dataflow::inflow_of(Node& user, size_t input, uint64_t previous_run) {
  struct Way {
    Edge edge;
    bool of_floats;  // a missing record of integers is no loss
    bool unchanged;  // only passed on from there
    bool same_pass;  // no loop lies between
  };
  Inflow inflow;
  std::vector<Way> ways = {{user.inputs[input], user.op->takes_floats_at(input), true, !passes_on(user)}};
  std::set<const Node*> seen;
  while (!ways.empty()) {
    const Way way = ways.back();
    ways.pop_back();
    Node& node = *way.edge.node;
    const Node::Slot& slot = node.output(way.edge.slot);
    // After a loss of records, one that is older than the user's last may be of an earlier call.
    const bool is_stale =
        slot.sequence <=
        (way.same_pass && journal_.lost_records ? std::max(previous_run, run_start_) : run_start_);
    const bool knows = slot.value.flagged || slot.value.health.knows(Health::kFlags);
    if (!is_stale && knows && !is(node, TfOp::kEntersLoop)) {
      absorb(inflow.origins, slot.value.origins);
      if (way.unchanged && (inflow.value == nullptr || slot.value.is_bad())) {
        inflow.value = &slot.value;
        inflow.producer = site_of(node);
      }
      continue;
    }
    if (slot.mutes_healthy || is(node, TfOp::kDescribes) || !seen.insert(&node).second) continue;
    const Inflow own = own_inflow(node);
    absorb(inflow.possible, own.possible);
    const bool could_give_birth =
        node.op != nullptr && !node.op->traits.is(op_flag::kMoves | op_flag::kCasts);
    // These are recorded whenever they are of floats, unless they were filtered out or dropped.
    const bool is_missing =
        could_give_birth || (journal_.lost_records && !passes_on(node) && is(node, TfOp::kComputes));
    const Inflow::Doubt doubt = is_missing ? Inflow::kUnrecorded : own.doubt;
    if (way.of_floats && doubt > inflow.doubt)
      std::tie(inflow.doubt, inflow.entry) = std::pair(doubt, own.entry);
    if (is(node, TfOp::kReadsVariable)) continue;
    for (size_t index = 0; index < node.inputs.size(); ++index) {
      const bool of_floats = node.op->takes_floats_at(index) && !node.op->traits.is(op_flag::kCasts);
      ways.push_back({node.inputs[index], way.of_floats && (of_floats || passes_on(node)),
                      way.unchanged && passes_on(node),
                      way.same_pass && !is(node, TfOp::kEntersLoop) && !is(node, TfOp::kBranches)});
    }
  }
  return inflow;
}

void Dataflow::follow(Node& node, Node::Slot& output, const Observation& observation, uint64_t previous_run) {
  std::vector<Inflow> inputs;
  const bool is_source = is(node, TfOp::kReadsVariable) || is(node, TfOp::kFeeds);
  for (size_t index = 0; index < node.inputs.size() && !is_source; ++index)
    inputs.push_back(inflow_of(node, index, previous_run));
  Inflow own = own_inflow(node);
  // The ops inside a call left no record of the value, as under XLA.
  if (is(node, TfOp::kCalls) && !any(own.possible)) own.doubt = Inflow::kUnrecorded;
  if (!is(node, TfOp::kConstant) && (own.doubt != Inflow::kNone || any(own.possible)))
    inputs.push_back(std::move(own));
  // A variable that went bad though nothing bad was written to it overflowed in its update.
  Node* update = is(node, TfOp::kReadsVariable) && previous_run != 0 && !any(journal_.in_variables) &&
                         !journal_.lost_records
                     ? update_of(node)
                     : nullptr;
  if (update != nullptr) inputs.clear();
  journal_.lineage.follow({.traits = update != nullptr    ? OpTraits{op_flag::kArithmetic}
                                     : node.op != nullptr ? node.op->traits
                                                          : OpTraits{},
                           .moment = journal_.now(site_of(update != nullptr ? *update : node)),
                           .inputs = inputs,
                           .is_constant = is(node, TfOp::kConstant),
                           .elements = observation.elements ? &*observation.elements : nullptr},
                          output.value);
  if (!node.graph->prepares_data) absorb(recent_, output.value.origins);
}

// An op with no float output leaves no record, so it is judged as its input is made.
void Dataflow::judge_users(Node& node, size_t slot) {
  const SummarisedValue& value = node.output(slot).value;
  walk_users({&node, slot}, [&](Edge edge) {
    Node& user = *edge.node;
    const bool is_result = is(user, TfOp::kForwards) && user.graph->outer != nullptr && user.outputs.empty();
    if (is_result || is(user, TfOp::kCalls) || is(user, TfOp::kStores)) {
      absorb(node.graph->prepares_data ? journal_.in_data_sets : handed_over_, value.origins);
    }
    const bool writes = is(user, TfOp::kAssigns) || is(user, TfOp::kUpdates);
    const bool may_be_sink =
        writes ? edge.slot > 0
               : is(user, TfOp::kAsserts) || user.op->traits.is(op_flag::kDecides | op_flag::kTests);
    // In a function, a variable is only a numbered argument.
    const bool is_named = writes && user.graph->outer == nullptr;
    if (may_be_sink)
      journal_.judge_use(*user.op, journal_.now(site_of(user)), value,
                         is_named ? own_name(*user.inputs[0].node) : "");
    return is(user, TfOp::kForwards) || is(user, TfOp::kEntersLoop);
  });
}

// The value's last chance to be used is over.
void Dataflow::retire(Edge output) {
  Node& node = *output.node;
  const Node::Slot& slot = node.output(output.slot);
  if (!is_computed(slot.value.origins) || slot.retired || node.graph->prepares_data) return;
  Moment made = journal_.now(site_of(node));
  made.sequence = slot.sequence;
  for (const Edge user : slot.users) {
    const Node& cast = *user.node;
    if (!cast.op->traits.is(op_flag::kCasts)) continue;
    const bool gave_integers =
        cast.last_run > slot.sequence
            ? is_integer(cast.outputs[0].value.dtype)
            : cast.last_run == 0 && node.graph->traces_all_floats && !journal_.lost_records;
    if (gave_integers)
      journal_.lineage.read_by(cast.op->traits.flags, journal_.now(site_of(*user.node)), slot.value);
  }
  // Later outputs are mostly workspaces, and a branch passes on much that it does not use.
  const bool may_be_result = output.slot == 0 && !is(node, TfOp::kBranches) && !is(node, TfOp::kEntersLoop);
  if (may_be_result && made.phase == Phase::kForward && !was_used(output, true)) {
    // No record says which tensor is the loss, but a single number that gradients follow hardly is anything
    // else.
    if (slot.value.health.count <= 1 && ran_gradients_)
      journal_.lineage.use_as(SinkKind::kLoss, made, slot.value);
    journal_.add_dead_end(made, slot.value);
  }
  if (node.graph->outer == nullptr && (slot.fetched || (may_be_result && !was_used(output, false)))) {
    journal_.lineage.use_as(SinkKind::kEscape, made, slot.value);
  }
}

void Dataflow::record(Node& node, size_t slot, const Observation& observation) {
  Node::Slot& output = node.output(slot);
  if (any(output.value.origins)) {
    retire({&node, slot});
    output.value.origins = {};
  }
  output.retired = false;
  ran_gradients_ = ran_gradients_ || node.is_gradient;
  const uint64_t previous_run = output.sequence;
  output.sequence = node.last_run = journal_.next_sequence();
  if (output.value.id.storage == 0) output.value.id.storage = journal_.new_storage();
  ++output.value.id.version;
  observation.store_in(output.value);
  journal_.count(output.value);
  has_session_ = has_session_ || node.graph->outer == nullptr;

  if (journal_.follows(output.value)) {
    follow(node, output, observation, previous_run);
    judge_users(node, slot);
    if (is_computed(output.value.origins) && !node.graph->prepares_data) bad_outputs_.insert({&node, slot});
  }
  if (!journal_.wants_events()) return;
  std::vector<ValueId> inputs;
  for (Edge edge : node.inputs) {
    // Bounded, since a damaged graph may hold a cycle.
    for (int hops = 0; hops < 8 && edge.node->output(edge.slot).sequence == 0 && passes_on(*edge.node) &&
                       !edge.node->inputs.empty();
         ++hops) {
      edge = edge.node->inputs[0];
    }
    if (const ValueId id = edge.node->output(edge.slot).value.id; id.storage != 0) inputs.push_back(id);
  }
  journal_.add_event(site_of(node), std::move(inputs), {DumpJournal::output_of(output.value, observation)});
}

Origins Dataflow::end_call() {
  for (const Edge output : bad_outputs_) retire(output);
  for (const Edge output : std::exchange(bad_outputs_, {})) output.node->output(output.slot).retired = true;
  journal_.end_call();
  ran_gradients_ = false;
  Origins results = from_other_graphs();
  arguments_ = handed_over_ = recent_ = {};
  return results;
}

void Dataflow::end_run(bool inside_call) {
  // In a session, its own graph shows what became of them.
  if (inside_call && !has_session_)
    journal_.lineage.use_as(SinkKind::kEscape, journal_.now(0), {.origins = handed_over_});
  end_call();
  run_start_ = journal_.sequence();
}

}  // namespace whynan::tfdbg
