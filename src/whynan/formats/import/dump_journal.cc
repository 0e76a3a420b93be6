#include "whynan/formats/import/dump_journal.h"

#include <algorithm>

#include "whynan/health/scan.h"
#include "whynan/lineage/source_hints.h"
#include "whynan/tensor/walk.h"
#include "whynan/trace/sinks.h"

namespace whynan::tfdbg {
namespace {

constexpr int64_t kMaxBytesKept = 2048;
constexpr int64_t kMaxRepeats = 128;
constexpr size_t kMaxDeadEnds = 256;

}  // namespace

Observation Observation::of_tensor(const tf::Tensor& tensor, bool may_wait) {
  Observation observation{{tf::dtype_of(tensor.type), tensor.shape}};
  if (tensor.type == 0) observation.reading.shape.reset();
  if (!tensor.has_numbers()) return observation;
  observation.elements = tensor.view();
  Health& health = observation.reading.health;
  if (may_wait && tensor.borrowed != nullptr && is_dense(tensor.view())) {
    health = check(tensor.view(), {.threads = 1});
    if (!health.has_non_finite()) return observation;
  }
  health = summarize(tensor.view(), {.threads = 1});
  return observation;
}

void Observation::read(Mode mode, const tf::Tensor& tensor, bool may_wait) {
  if (mode == Mode::kFullTensor) return void(*this = of_tensor(tensor, may_wait));
  elements.reset();
  read_v2_summary(mode, tensor, reading);
}

void Observation::store_in(SummarisedValue& value) const {
  value.dtype = reading.dtype;
  value.shape = reading.shape;
  value.health = reading.health;
  value.flagged = reading.flagged;
  value.unsummarised = elements && reading.health.known == Health::kChecked ? elements->data : nullptr;
  value.elements.clear();
  if (elements && element_count(elements->shape) <= kMaxBytesKept / info(elements->dtype).size) {
    std::string scratch;
    value.elements = tf::dense_bytes(*elements, scratch);
  }
}

DumpJournal::DumpJournal(Journal& journal, const EventHandler* events) : journal_(journal), events_(events) {
  journal_.is_from_dump = true;
}

const TfOp& DumpJournal::op(std::string_view type) {
  const auto known = ops_.find(type);
  return known != ops_.end() ? known->second
                             : ops_.emplace(op_types_.emplace_back(type), tf_op(type)).first->second;
}

uint32_t DumpJournal::add_stack(Stack stack) {
  stack.runtime = Runtime::kTensorFlow;
  const uint32_t id = stack.id = static_cast<uint32_t>(hints_.size());
  hints_.push_back(hints_from(stack));
  journal_.add(std::move(stack));
  return id;
}

uint32_t DumpJournal::add_site(Site site) {
  const uint32_t id = site.id = static_cast<uint32_t>(journal_.sites.size() + 1);
  journal_.add(std::move(site));
  return id;
}

void DumpJournal::add_gap(const std::string& what, int64_t count, bool whole) {
  std::vector<Gap>& gaps = journal_.progress.gaps;
  const auto same = std::find_if(gaps.begin(), gaps.end(), [&](const Gap& gap) { return gap.what == what; });
  (same != gaps.end() ? *same : gaps.emplace_back(Gap{what, 0, whole})).count += count;
}

void DumpJournal::count(const SummarisedValue& output) {
  if (output.flagged || output.health.knows(Health::kFlags)) ++journal_.progress.ops;
}

Output DumpJournal::output_of(const SummarisedValue& value, const Observation& observation) {
  Output output{value.id, value.dtype, value.shape, value.health};
  output.flagged = value.flagged;
  if (observation.elements && is_inexact(value.dtype)) {
    output.histogram = sampled_histogram_of(*observation.elements, kHistogramSample);
  }
  return output;
}

void DumpJournal::add_event(uint32_t site, std::vector<ValueId> inputs, std::vector<Output> outputs) {
  stopped_ =
      stopped_ || !(*events_)(journal_, Event{sequence_, site, step, std::move(inputs), std::move(outputs)});
}

void DumpJournal::judge_use(const TfOp& user, const Moment& now, const SummarisedValue& value,
                            const std::string& variable) {
  if (user.kind == TfOp::kAssigns || user.kind == TfOp::kUpdates) {
    absorb(in_variables, value.origins);
    // An update may leave a value of another class than it was given.
    for (const OriginPtr& origin : user.kind == TfOp::kUpdates ? value.origins : Origins{}) {
      for (const ValueClass kind : kBadClasses) {
        if (origin && !in_variables[kind]) in_variables[kind] = pass_through(origin, now, kind, false);
      }
    }
    lineage.use_as(user.kind == TfOp::kUpdates ? SinkKind::kWeight : SinkKind::kBuffer, now, value, variable);
  } else if (user.kind == TfOp::kAsserts) {
    lineage.use_as(SinkKind::kCrash, now, value);
  } else if (user.traits.is(op_flag::kDecides) && !user.traits.is(op_flag::kElementwise)) {
    // No record says whether the indices of a maximum or a sort are used. Its values keep an infinity.
    if (!user.traits.is(op_flag::kMoves) || value.origins[kNan])
      lineage.read_by(op_flag::kDecides, now, value);
  } else if (user.traits.is(op_flag::kTests)) {
    lineage.read_by(op_flag::kTests, now, value);
  }
}

void DumpJournal::add_birth(Birth& birth) {
  birth.id = ++births_;
  birth.inferred = true;
  if (birth_counts_[birth.site]++ == 0) journal_.add(birth);
}

void DumpJournal::add_sink(const Birth& birth, Sink sink) {
  if (++sink_counts_[{birth.site, sink.kind}] > kMaxRepeats) return;
  journal_.add(birth);
  journal_.add(std::move(sink));
}

void DumpJournal::add_dead_end(const Moment& made, const SummarisedValue& value) {
  for (const OriginPtr& origin : value.origins) {
    if (!origin || origin->is_deliberate_infinity() || origin->through_derivative || origin->birth->silenced)
      continue;
    if (dead_ends_.size() == kMaxDeadEnds) dead_ends_.pop_front();
    dead_ends_.emplace_back(
        origin->birth->record,
        sink_for(*origin, made, {.kind = SinkKind::kLoss, .elements = value.health.count}));
  }
}

void DumpJournal::find_losses() {
  const std::vector<Sink> harms = journal_.sinks;
  for (auto& [birth, loss] : dead_ends_) {
    for (const Sink& harm : harms) {
      const Birth& harmful = journal_.births.at(harm.birth);
      const bool is_its_derivative =
          journal_.site(harmful.site).stack == journal_.site(birth.site).stack && harmful.step == birth.step;
      if (!may_be_harm(harm) || !harm.through_derivative || (harmful.id != birth.id && !is_its_derivative))
        continue;
      // The gradients may have run first.
      loss.sequence = birth.sequence =
          std::min(birth.sequence, harmful.sequence - (harmful.id != birth.id ? 1 : 0));
      journal_.add(birth);
      journal_.add(loss);
      break;
    }
  }
}

void DumpJournal::finish() {
  find_losses();
  // A graph's ops run in any order that suits them, so the first harm may not be that of the first birth.
  const auto order = [&](const Sink& sink) {
    return std::pair(journal_.births.at(sink.birth).sequence, sink.sequence);
  };
  std::stable_sort(journal_.sinks.begin(), journal_.sinks.end(),
                   [&](const Sink& a, const Sink& b) { return order(a) < order(b); });
  Progress& progress = journal_.progress;
  for (const auto& [site, count] : birth_counts_) progress.births.push_back({site, count});
  progress.finished = true;
  if (progress.ops == 0)
    add_gap("the dump holds no values or summaries that could show a NaN or an infinity", 1, true);
}

}  // namespace whynan::tfdbg
