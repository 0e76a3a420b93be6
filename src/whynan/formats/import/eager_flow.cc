#include "whynan/formats/import/eager_flow.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <utility>

namespace whynan::tfdbg {
namespace {

constexpr size_t kMaxBadTensors = 1 << 13;

template <class T>
void prefetch(const T& object) {
  for (size_t at = 0; at < sizeof object; at += 64)
    __builtin_prefetch(reinterpret_cast<const char*>(&object) + at, 1);
}

}  // namespace

const EagerFlow::Tensor* EagerFlow::find(int64_t id) const {
  const auto bad = may_be_bad_[mark_of(id)] ? bad_.find(id) : bad_.end();
  if (bad != bad_.end()) return &bad->second;
  return !latest_.empty() && latest_[place_of(id)].id == id ? &latest_[place_of(id)] : nullptr;
}

// Identity leaves no record, so an unknown tensor may be the last bad one under a new id.
Origins EagerFlow::passed_by_identity(int64_t id, bool in_update) const {
  const auto last = bad_.find(last_bad_id_);
  const bool fits = last != bad_.end() && (in_update || (last->first < id && last->second.may_be_result));
  return fits ? last->second.value.origins : Origins{};
}

Origins EagerFlow::origins_of_inputs(const BriefExecution& execution) const {
  Origins origins;
  for (const int64_t id : execution.input_ids) {
    if (const auto bad = bad_.find(id); bad != bad_.end()) absorb(origins, bad->second.value.origins);
    if (find(id) == nullptr) absorb(origins, passed_by_identity(id, false));
  }
  return origins;
}

uint32_t EagerFlow::site_of(const BriefExecution& execution, const TfOp& op) {
  const auto seed = reinterpret_cast<uintptr_t>(&op);  // there is one for each type
  uint32_t& site = sites_[XXH3_64bits(execution.location.data(), execution.location.size()) ^ seed];
  if (site != 0) return site;
  Stack stack = frames_.stack(frames_.find(execution.decode_frame_ids()));
  stack.name = execution.type;
  const Phase phase = stack.role == Role::kEngine                                   ? Phase::kBackward
                      : stack.role == Role::kOptimizer || op.kind == TfOp::kUpdates ? Phase::kOptimizer
                                                                                    : Phase::kForward;
  return site = journal_.add_site(
             {.stack = journal_.add_stack(std::move(stack)), .op = op.name, .phase = phase});
}

// The forward op is the latest of the right type that made or read what this gradient op, or one just before
// it, reads.
uint32_t EagerFlow::derivative_site(const BriefExecution& execution, uint32_t site) {
  const Journal& journal = journal_.journal();
  const std::string op = journal_.op(differentiated_type(journal.stack_of(site))).name;
  std::vector<int64_t> read = execution.input_ids;
  for (size_t index = 0; index < read.size() && read.size() < 16; ++index) {
    const Tensor* tensor = find(read[index]);
    if (tensor != nullptr && tensor->made.phase == Phase::kBackward)
      read.insert(read.end(), tensor->made_from.begin(), tensor->made_from.end());
  }
  const auto made_or_read = [](const Tensor& tensor, int64_t id) {
    return id >= 0 && (tensor.id == id || tensor.made_from[0] == id || tensor.made_from[1] == id);
  };
  const Tensor* forward = nullptr;
  for (auto id = read.begin(); id != read.end() && forward == nullptr; ++id) {
    // The op that reads a tensor has a later id, and is seldom far behind.
    for (int64_t later = *id; *id >= 0 && later - *id < 64 && later < INT64_MAX && forward == nullptr;
         ++later) {
      const Tensor* tensor = find(later);
      if (tensor == nullptr || tensor->made.phase != Phase::kForward || !made_or_read(*tensor, *id)) continue;
      if (journal.site(tensor->made.site).op == op) forward = tensor;
    }
  }
  if (forward == nullptr) return site;
  uint32_t& derivative = derivative_sites_[{forward->made.site, site}];
  if (derivative != 0) return derivative;
  return derivative = journal_.add_site({.stack = journal.site(forward->made.site).stack,
                                         .op = op,
                                         .phase = Phase::kBackward,
                                         .inner_op = journal.site(site).op});
}

void EagerFlow::report_training(const BriefExecution& execution, const TfOp& op, Phase phase) {
  if (op.kind == TfOp::kUpdates && !execution.input_ids.empty()) {
    training_.variable_updated(execution.input_ids[0]);
  } else if (phase == Phase::kForward) {
    begin_forward();
  }
}

// The journal's steps also have those of calls.
void EagerFlow::begin_forward() {
  const int64_t before = training_.step();
  training_.forward_began();
  if (journal_.step) *journal_.step += training_.step() - before;
}

void EagerFlow::judge_inputs(const BriefExecution& execution, const TfOp& op, const Moment& now) {
  // No record says which tensor is the loss: it is the one that is left over as the gradients begin.
  if (now.phase == Phase::kBackward) {
    const auto loss = bad_.find(std::exchange(loss_candidate_, -1));
    if (loss != bad_.end() && loss->second.may_be_result && is_computed(loss->second.value.origins)) {
      journal_.lineage.use_as(SinkKind::kLoss, journal_.now(loss->second.made.site), loss->second.value);
    }
  }
  for (const int64_t id : execution.input_ids) {
    const auto bad = may_be_bad_[mark_of(id)] ? bad_.find(id) : bad_.end();
    if (bad == bad_.end()) continue;
    Tensor& tensor = bad->second;
    tensor.last_use = now.sequence;
    journal_.judge_use(op, now, tensor.value);
    // In the health modes, an output that is not of floats has an empty entry.
    const bool gives_integers =
        execution.tensors.size() == 1 &&
        (execution.tensors[0].type == 0 || is_integer(tf::dtype_of(execution.tensors[0].type)));
    if (op.traits.is(op_flag::kCasts) && gives_integers)
      journal_.lineage.read_by(op.traits.flags, now, tensor.value);
    const bool filters = op.traits.is(op_flag::kCompares) && tensor.value.health.count > 1;
    if (op.kind != TfOp::kDescribes || filters) tensor.may_be_result = false;
  }
}

std::vector<Inflow> EagerFlow::inflows_of(const BriefExecution& execution, const TfOp& op, bool in_update) {
  if (op.kind == TfOp::kReadsVariable) {
    return {
        {.possible = journal_.in_variables,
         .doubt = first_kept_id > 0 || journal_.lost_records ? Inflow::kUnrecorded : Inflow::kFromOutside}};
  }
  std::vector<Inflow> inflows;
  for (const int64_t id : execution.input_ids) {
    const bool of_floats = op.takes_floats_at(inflows.size());
    Inflow& inflow = inflows.emplace_back();
    const Tensor* tensor = find(id);
    if (tensor != nullptr && (tensor->value.flagged || tensor->value.health.knows(Health::kFlags))) {
      inflow = {.value = &tensor->value, .producer = tensor->made.site, .origins = tensor->value.origins};
    } else if (tensor != nullptr) {
      // Its op was filtered out, or it is of integers.
      if (of_floats) inflow.doubt = Inflow::kUnrecorded;
    } else if (of_floats) {
      inflow.doubt = id < first_kept_id ? Inflow::kUnrecorded : Inflow::kFromOutside;
      inflow.possible = passed_by_identity(id, in_update);
    }
  }
  return inflows;
}

// An unknown input that was taken for the last bad tensor stays that tensor for later ops.
void EagerFlow::note_aliases(const BriefExecution& execution, std::span<const Inflow> inflows) {
  for (size_t index = 0; index < inflows.size(); ++index) {
    if (!any(inflows[index].possible)) continue;
    Tensor& last = bad_[last_bad_id_];
    last.may_be_result = false;
    bad_.try_emplace(execution.input_ids[index], last);
    may_be_bad_.set(mark_of(execution.input_ids[index]));
    return;
  }
}

void EagerFlow::record(const BriefExecution& execution, const TfOp& op, const Inflow& inside) {
  latest_.resize(kLatestTensors);
  for (const int64_t id : execution.output_ids) prefetch(latest_[place_of(id)]);
  // An output that was filtered out has no entry. Nothing says which it was, so it is taken to be the last.
  static const tf::Tensor kNoEntry;
  const size_t count = execution.output_ids.size();
  if (observations_.size() < count) observations_.resize(count);
  for (size_t slot = 0; slot < count; ++slot) {
    observations_[slot].read(execution.mode,
                             slot < execution.tensors.size() ? execution.tensors[slot] : kNoEntry,
                             !journal_.wants_events());
  }

  uint32_t site = site_of(execution, op);
  const Phase phase = journal_.journal().site(site).phase;
  report_training(execution, op, phase);
  journal_.next_sequence();
  const auto is_bad = [](const Observation& seen) {
    return seen.reading.flagged || seen.reading.health.has_non_finite();
  };
  const bool follows =
      !journal_.lineage.weights_are_ruined() &&
      std::any_of(observations_.begin(), observations_.begin() + std::ssize(execution.output_ids), is_bad);
  if (phase == Phase::kBackward && (follows || journal_.wants_events()))
    site = derivative_site(execution, site);
  const Moment now = journal_.now(site);

  std::vector<Inflow> inflows;
  if (follows && op.kind != TfOp::kCalls && op.kind != TfOp::kFeeds)
    inflows = inflows_of(execution, op, phase == Phase::kOptimizer);
  if (follows && (op.kind == TfOp::kCalls || op.kind == TfOp::kFeeds || op.kind == TfOp::kStores))
    inflows.push_back(inside);
  if (!bad_.empty()) judge_inputs(execution, op, now);

  if (outputs_.size() < count) outputs_.resize(count);
  const std::span<Tensor> outputs(outputs_.data(), count);
  std::vector<Output> described;
  for (size_t slot = 0; slot < outputs.size(); ++slot) {
    Tensor& tensor = outputs[slot];
    const Observation& seen = observations_[slot];
    tensor.value.origins = {};
    tensor.may_be_result = false;
    tensor.made_from = {-1, -1};
    tensor.id = execution.output_ids[slot];
    tensor.value.id = {journal_.new_storage(), 1};
    tensor.made = now;
    tensor.last_use = now.sequence;
    std::copy_n(execution.input_ids.begin(), std::min<size_t>(execution.input_ids.size(), 2),
                tensor.made_from.begin());
    seen.store_in(tensor.value);
    journal_.count(tensor.value);
    if (journal_.wants_events()) described.push_back(DumpJournal::output_of(tensor.value, seen));
    if (!follows || !tensor.value.is_bad()) continue;
    journal_.lineage.follow({op.traits, now, inflows, false, seen.elements ? &*seen.elements : nullptr},
                            tensor.value);
    // An op's later outputs are mostly workspaces, as are those that a function keeps for its gradient.
    tensor.may_be_result = slot == 0 || (op.kind == TfOp::kCalls && !execution.type.starts_with("__forward"));
  }
  if (journal_.wants_events()) {
    std::vector<ValueId> inputs;
    for (const int64_t id : execution.input_ids) {
      if (const Tensor* input = find(id)) inputs.push_back(input->value.id);
    }
    journal_.add_event(site, std::move(inputs), std::move(described));
  }

  if (op.kind == TfOp::kComputes) note_aliases(execution, inflows);
  for (Tensor& tensor : outputs) {
    const int64_t id = tensor.id;
    if (!any(tensor.value.origins)) {
      latest_[place_of(id)] = std::move(tensor);
      continue;
    }
    if (tensor.may_be_result && phase == Phase::kForward) loss_candidate_ = id;
    bad_[last_bad_id_ = id] = std::move(tensor);
    may_be_bad_.set(mark_of(id));
  }
  if (bad_.size() > kMaxBadTensors) forget_old_tensors();
}

void EagerFlow::retire(const Tensor& tensor) {
  // A program that trains shows a harmful gradient in its weights; the rest are ones that it had no use for.
  if (!tensor.may_be_result || (tensor.made.phase == Phase::kBackward && training_.trains())) return;
  journal_.lineage.use_as(SinkKind::kEscape, tensor.made, tensor.value);
}

void EagerFlow::forget_old_tensors() {
  std::vector<std::pair<uint64_t, int64_t>> by_age;
  for (const auto& [id, tensor] : bad_) by_age.emplace_back(tensor.last_use, id);
  std::sort(by_age.begin(), by_age.end());
  by_age.resize(bad_.size() > kMaxBadTensors ? bad_.size() / 2 : bad_.size());
  for (const auto& [last_use, id] : by_age) retire(bad_.extract(id).mapped());
  may_be_bad_.reset();
  for (const auto& [id, tensor] : bad_) may_be_bad_.set(mark_of(id));
}

void EagerFlow::finish() {
  while (!bad_.empty()) forget_old_tensors();
  begin_forward();
}

}  // namespace whynan::tfdbg
