#include "whynan/record/recorder.h"

#include <pthread.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "whynan/base/error.h"
#include "whynan/blame/verdict.h"
#include "whynan/record/unwritten.h"
#include "whynan/trace/sinks.h"

namespace whynan {
namespace {

constexpr std::chrono::milliseconds kResultsPeriod(100);
constexpr const char* kOwedResults = "the last ops on a GPU, which has not finished them";

thread_local HeldSinks* held_sinks = nullptr;

bool any_has_origins(std::span<const Operand> operands) {
  return std::ranges::any_of(operands, [](const Operand& operand) {
    return operand.storage != nullptr && operand.storage->has_origins();
  });
}

// Not inlined, or each use of the vector would look the thread's storage up again.
[[gnu::noinline]] std::vector<OutputView>& output_views() {
  thread_local std::vector<OutputView> views;
  return views;
}

std::span<OutputView> room_for_outputs(size_t count) {
  std::vector<OutputView>& views = output_views();
  if (views.size() < count) [[unlikely]]
    views.resize(count);
  const std::span room(views.data(), count);
  std::ranges::fill(room, OutputView());
  return room;
}

const Op& op_of(const CapturedOp& op) { return *static_cast<const Op*>(op.raw.op); }

// Those of forked processes, such as a data loader's, that have met harm since the given sequence number, or
// were killed, or still train.
std::map<std::string, Journal> journals_of_workers(const std::filesystem::path& folder, uint64_t since) try {
  std::map<std::string, Journal> journals = read_abridged({folder}).journals;
  std::erase_if(journals, [&](const auto& entry) {
    const Journal& journal = entry.second;
    const Progress& progress = journal.progress;
    const bool is_open =
        !progress.finished && !progress.terminated && (!journal.is_running || progress.trains);
    const bool has_harm = !journal.sinks.empty() && journal.sinks.back().sequence >= since;
    return !journal.process.forked || !(has_harm || is_open);
  });
  return journals;
} catch (const Error&) {
  return {};  // the writer has reported the folder already
}

}  // namespace

UnwrittenMemory& unwritten_memory() {
  static auto* const memory = new UnwrittenMemory;  // never destroyed, as the recorder is not
  return *memory;
}

Recorder& Recorder::instance() {
  // Never destroyed: other threads may run ops while the process exits.
  static auto* const recorder = new Recorder;
  return *recorder;
}

Recorder::Recorder() : results_ticker_(kResultsPeriod, [this](bool) { take_arrived_results(); }) {
  pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                 [] {
                   Recorder& child = instance();
                   child.journal_writer_.reset();
                   child.has_parents_gpu_ |= child.device_ops_ && !child.stand_in_;
                   // Its ring belongs to the parent's devices, and is not even mapped here.
                   [[maybe_unused]] const DeviceOps* abandoned = child.device_ops_.release();
                   child.stand_in_.reset();
                   child.defers_ = false;
                   child.copy_source_.backend = nullptr;
                   child.forked_ = true;
                   child.mutex_.unlock();
                 });
}

void Recorder::make_journal_writer() {
  journal_writer_ = std::make_unique<JournalWriter>(sites_, options_, forked_);
}

void Recorder::start(RecordingOptions options, Filters filters) {
  const std::lock_guard lock(mutex_);
  options_ = std::move(options);
  filters_ = !filters.pass_all();
  scope_ = Scope(std::move(filters));
  has_skipped_ = doubts_state_ = false;
  ++recording_number_;
  forked_ = options_.parent_sequence.has_value();  // to start in a forked process makes no worker
  sequence_ = std::max(sequence_, options_.parent_sequence.value_or(0));
  journal_writer_.reset();
  training_ = TrainingTracker([this](const LossScale& scale) { journal_writer().add_loss_scale(scale); });
  measurements_.context.level = options_.level;
  measurements_.context.recording = recording_number_;
  measurements_.begin_step(0);
  lineage_.forget();
  lineage_.forget_outside_errors();
  unwritten_memory().forget_all();
  reproducers_.forget();
  wants_steps_until_ = 0;
  recording_ = true;
  journal_writer();
}

void Recorder::finish() {
  results_ticker_.stop();
  while_recording([&] {
    wait_for_devices();
    recording_ = false;
    if (!journal_writer_) return;
    if (is_owed_results_) journal_writer_->add_gap(kOwedResults, true);
    training_.finish();
    note_missed_filters();
    journal_writer_->set_steps(training_.step(), training_.trains());
    reproducers_.settle(*journal_writer_, 0);
    journal_writer_->flush(true);
  });
}

uint64_t Recorder::sequence() {
  const std::lock_guard lock(mutex_);
  return sequence_;
}

Recorder::Mark Recorder::mark() {
  const std::lock_guard lock(mutex_);
  wait_for_devices();
  lineage_.forget();
  unwritten_memory().forget_all();
  journal_writer().forget_repeats();
  journal_writer().note_exception(false);
  journal_writer().flush();
  return {++sequence_, journal_writer().ops()};
}

Report Recorder::report(const Mark& since, bool live) {
  const std::lock_guard lock(mutex_);
  wait_for_devices();
  if (recording_ && !live) reproducers_.settle(journal_writer(), since.sequence);
  if (recording_) journal_writer().flush();
  Trace trace{options_.folder};
  if (!live) trace.journals = journals_of_workers(options_.folder, since.sequence);
  Journal& journal = trace.journals[journal_writer().process()] = journal_writer().journal();
  journal.progress.ops -= since.ops;
  journal.progress.finished = true;
  if (is_owed_results_ && recording_) journal.progress.gaps.push_back({kOwedResults, 1, true});
  return analyse(trace, {.since = since.sequence, .live = live});
}

const Op& Recorder::define_op(const std::string& name, bool elementwise, const std::string& like) {
  const std::lock_guard lock(mutex_);
  return sites_.define_op(name, elementwise, like);
}

uint32_t Recorder::define_stack(Stack stack) {
  const std::lock_guard lock(mutex_);
  return sites_.define_stack(std::move(stack));
}

void Recorder::use_pool(int (*threads)(), ParallelFor parallel_for) {
  measurements_.context.pool_threads = threads;
  measurements_.context.parallel_for = parallel_for;
}

void Recorder::add_birth(Birth& birth) {
  birth.id = ++births_;
  if (place_ != nullptr) birth.iteration = place_->iteration;
  journal_writer().count_birth(birth);
  if (!is_finite_garbage(birth)) reproducers_.note_birth(birth);
}

void Recorder::add_sink(const Birth& birth, Sink sink) {
  if (is_finite_garbage(birth)) return journal_writer().add_sink(birth, std::move(sink));
  if (held_sinks != nullptr && held_sinks->is_for(birth) && may_be_harm(sink)) {
    held_sinks->sinks.emplace_back(birth, std::move(sink));
    return;
  }
  if (may_be_harm(sink)) ++sinks_;
  if (sink.kind == SinkKind::kLoss) journal_writer().note_loss(std::nullopt, training_.has_optimizer());
  sink.exchanges = exchanges_;
  reproducers_.note_sink(birth, sink, journal_writer());
  journal_writer().add_sink(birth, std::move(sink));
}

void Recorder::note_finite_loss(const Moment& now) {
  journal_writer().note_loss(now.sequence, training_.has_optimizer());
}

void Recorder::enrol(std::span<Operand> operands) {
  for (const Operand& operand : operands) {
    if (operand.storage == nullptr || tracked(operand).recording == recording_number_) continue;
    TrackedStorage& storage = tracked(operand);
    if (storage.recording != 0) [[unlikely]]
      storage = TrackedStorage();
    storage.recording = recording_number_;
    storage.id.storage = ++storages_;
  }
}

Phase Recorder::phase_of(const CapturedOp& op) const {
  if (op.raw.running_node != 0 || (op.place != nullptr && op.place->backward)) return Phase::kBackward;
  if (op.raw.differentiable) return Phase::kForward;
  const SiteTable::StackFacts& stack = sites_.facts(op.raw.stack);
  // An update written by hand is whatever is done to a gradient outside the model and the graph.
  const auto reads_gradient = [](const Operand& input) {
    return input.storage != nullptr && tracked(input).from_gradient;
  };
  const bool in_model = op.place != nullptr ? op_of(op).traits.is(op_flag::kContracts) : stack.in_module;
  const bool has_gradient = op.place != nullptr && op.place->reads_gradient
                                ? *op.place->reads_gradient
                                : std::ranges::any_of(op.inputs, reads_gradient);
  const bool updates = stack.role == Role::kOptimizer || (!in_model && has_gradient);
  return updates ? Phase::kOptimizer : Phase::kForward;
}

OpCall Recorder::prepare(const CapturedOp& op) {
  enrol(op.inputs);
  enrol(op.outputs);
  const Phase phase = phase_of(op);
  // Derivative code in Python has lines of its own; the built-in kind takes those of its forward op.
  const bool is_built_in =
      phase == Phase::kBackward && sites_.facts(op.raw.stack).role == Role::kEngine && op.exchange == nullptr;
  uint32_t forward = is_built_in ? sites_.site_of_node(op.raw.running_node) : 0;
  if (op.place != nullptr && op.place->derivative_of != nullptr)
    forward = sites_.site_for(op.raw.stack, *op.place->derivative_of, Phase::kForward);
  const bool is_by_hand = op.raw.running_node != 0 && !is_built_in && op.exchange == nullptr;
  const uint32_t stack = is_by_hand ? sites_.backward_stack(op.raw.stack, op.raw.running_node) : op.raw.stack;
  const uint32_t site =
      forward != 0 ? sites_.derivative_site(forward, op_of(op)) : sites_.site_for(stack, op_of(op), phase);
  if (op.raw.first_new_node != op.raw.end_new_node) {
    sites_.remember_nodes(op.raw.first_new_node, op.raw.end_new_node, forward != 0 ? forward : site);
  }
  return {.op = op_of(op).traits,
          .moment = now(site, phase),
          .inputs = op.inputs,
          .outputs = op.outputs,
          .exchange = op.exchange};
}

OpCall Recorder::next_call(const CapturedOp& op) {
  ++sequence_;
  OpCall call = prepare(op);
  for (size_t index = 0; index < op.raw.input_count; ++index) {
    if ((op.raw.inputs[index].flags & kWhynanWeight) != 0)
      training_.parameter_read(tracked(op.inputs[index]));
  }
  // Few of a graph's ops are reported, so its backward pass may show only in what reads the result.
  if (op.place != nullptr && op.place->reads_gradient.value_or(false)) training_.gradient_taken();
  training_.op_ran(call, op.raw.differentiable);
  publish_steps();
  call.moment = now(call.moment.site, call.moment.phase);
  kernel_runs_.take_reported(call.moment);
  return call;
}

bool Recorder::has_clean_inputs(const WhynanCall& call) {
  const std::lock_guard lock(mutex_);
  return std::ranges::all_of(std::span(call.inputs, call.input_count), [&](const WhynanOperand& input) {
    const auto* storage = static_cast<const TrackedStorage*>(input.storage);
    return storage == nullptr ||
           (storage->recording == recording_number_ && storage->scanned && !storage->has_origins() &&
            !storage->late && !unwritten_memory().has(storage));
  });
}

SavedInputs Recorder::before(const CapturedOp& op) {
  SavedInputs saved;
  while_recording([&] {
    OpCall call = prepare(op);
    if (can_skip(op, call)) return;
    sync_to_host(op.inputs);
    if (!defers_) unwritten_memory().before(call);
    saved = lineage_.before(call);
  });
  return saved;
}

bool Recorder::after(const CapturedOp& op, SavedInputs* saved) {
  if (!recording_) return false;
  if (filters_) {
    const std::lock_guard lock(mutex_);
    if (!recording_ || skip(op)) return false;
  }
  bool holds_origins = false;
  // The scans take most of the time, and need no lock.
  const std::span<OutputView> stored = room_for_outputs(op.outputs.size());
  const bool writes_values = !Lineage::skips_check(op_of(op).traits);
  for (size_t index = 0; index < op.outputs.size(); ++index) {
    if (writes_values) {
      measurements_.scan(op.outputs[index], op.place != nullptr, stored[index]);
    } else {
      op.outputs[index].health = {};
    }
  }

  while_recording([&] {
    OpCall call = next_call(op);
    sync_to_host(op.inputs);
    sync_to_host(op.outputs);
    if (op.raw.rerun != nullptr) {
      call.rerun = [&raw = op.raw](std::span<double* const> inputs, size_t output, std::span<double> result) {
        return raw.rerun(raw.context, inputs.data(), output, result.data(), result.size());
      };
    }
    place_ = op.place;
    const std::unique_ptr<Recorder, void (*)(Recorder*)> leave(this, [](Recorder* self) {
      self->place_ = nullptr;
      self->reproducers_.end();
    });
    // It has to see every write, and most go unseen on a GPU, at the sentinel level and under a filter.
    if (UnwrittenMemory& unwritten = unwritten_memory();
        defers_ || filters_ || options_.level == Level::kSentinel) {
      if (!unwritten.is_empty()) unwritten.forget_all();
    } else if (op.place == nullptr) {
      unwritten.after(call, *this);
    } else if (!unwritten.is_empty()) {
      for (const Operand& output : op.outputs) unwritten.forget(output.storage);
    }
    reproducers_.begin(op, call);
    lineage_.after(call, saved);
    // For comparing runs. A loader may fill its tensors later.
    if (options_.level == Level::kFull && op.place == nullptr &&
        sites_.facts(op.raw.stack).role != Role::kLoading) {
      for (size_t index = 0; index < op.outputs.size(); ++index) {
        Operand& output = op.outputs[index];
        if (output.has_values() && Lineage::scans_on_arrival(call.op, output))
          measurements_.scan(output, false, stored[index]);
      }
    }

    if (writes_values) measurements_.sample(call, stored);
    input_ids_.clear();
    for (const Operand& input : op.inputs) {
      if (input.storage != nullptr) input_ids_.push_back(input.storage->id);
    }
    for (size_t index = 0; index < op.outputs.size(); ++index) {
      const Operand& output = op.outputs[index];
      if (writes_values || op.exchange != nullptr) ++output.storage->id.version;
      stored[index].value = output.storage->id;
      stored[index].dtype = output.view.dtype;
      stored[index].shape = output.view.shape;
      stored[index].health = &output.health;
    }
    if (is_watched(op, call.moment)) {
      add_event({sequence_, call.moment.site, call.moment.step, input_ids_, stored});
    } else {
      count_left_out(1);
    }
    holds_origins = any_has_origins(op.inputs) || any_has_origins(op.outputs);
  });
  return holds_origins;
}

void Recorder::failed(const CapturedOp& op) {
  while_recording([&] {
    OpCall call = prepare(op);
    sync_to_host(op.inputs);
    lineage_.failed(call);
  });
}

Moment Recorder::recall(const CapturedOp& op) {
  Moment moment;
  while_recording([&] { moment = prepare(op).moment; });
  return moment;
}

Stack Recorder::stack_of(uint32_t site) {
  const std::lock_guard lock(mutex_);
  return sites_.stack(sites_.stack_of(site));
}

Moment Recorder::sink_moment(uint32_t stack, const std::string& op) {
  return now(sites_.site_for(stack, sites_.define_op(op, false), Phase::kForward), Phase::kForward);
}

std::shared_ptr<HeldTensors> Recorder::judge(SinkKind kind, uint32_t stack, const std::string& op,
                                             std::span<Operand> tensors, std::span<const std::string> names) {
  std::shared_ptr<HeldTensors> held;
  HostCopies copies;
  const bool is_copied =
      std::ranges::any_of(tensors, &Operand::is_on_device) && bring_to_host(copies, tensors, {});
  while_recording([&] {
    enrol(tensors);
    Moment moment = sink_moment(stack, op);
    // That of the update, not of what follows it.
    if (kind == SinkKind::kWeight) moment.step = training_.step_of(Phase::kOptimizer);
    std::vector<Operand> here;
    std::vector<Operand> there;
    std::vector<std::string> names_here;
    HeldTensors held_there{kind};
    for (size_t index = 0; index < tensors.size(); ++index) {
      (tensors[index].is_on_device() ? there : here).push_back(tensors[index]);
      (tensors[index].is_on_device() ? held_there.names : names_here).push_back(names[index]);
    }
    sync_to_host(here);
    if (kind == SinkKind::kBuffer) doubts_state_ = false;
    if (kind == SinkKind::kBuffer && (!defers_ || is_copied)) lineage_.note_buffers_judged();
    lineage_.judge(kind, moment, here, names_here);
    if (defers_) unwritten_memory().forget_all();
    for (const Operand& tensor : here) unwritten_memory().judge(kind, op, tensor, moment, *this);
    if (!is_copied && (defers_ || !there.empty()) && can_probe(there, {}))
      held = device_ops_->judge(std::move(held_there), moment, there);
    advance();
  });
  return held;
}

void Recorder::lend(uint32_t stack, const std::string& op, Operand& tensor) {
  while_recording([&] {
    enrol({&tensor, 1});
    sync_to_host({&tensor, 1});
    lineage_.lend(*tensor.storage, sink_moment(stack, op));
  });
}

void Recorder::outside_error(uint32_t stack, const std::string& op, BirthKind kind) {
  while_recording([&] {
    if (const SourceFacts source = sites_.stack(stack).source; source.is_dropped && !source.is_used) return;
    const Op& function = sites_.define_op(op, false);
    lineage_.note(
        {now(sites_.site_for(stack, function, Phase::kInput), Phase::kInput), kind, function.traits});
  });
}

void Recorder::crashed() {
  while_recording([&] {
    wait_for_devices();
    lineage_.crashed(now(0, Phase::kForward));
    journal_writer().note_exception(true);
  });
}

void Recorder::after_optimizer_step() {
  measurements_.begin_step(training_.step());
  if (measurements_.context.is_sampled_step || std::has_single_bit(static_cast<uint64_t>(training_.step())))
    suspect_skipped_ops();
}

void Recorder::publish_steps() {
  journal_writer().set_steps(training_.step(), training_.trains());
  wants_steps_until_ = journal_writer().live_alerts().wants_steps_until();
}

void Recorder::hold_sinks(HeldSinks* held) { held_sinks = held; }

void Recorder::release(const Birth& birth, Sink sink) {
  while_recording([&] { add_sink(birth, std::move(sink)); });
}

int64_t Recorder::step() {
  const std::lock_guard lock(mutex_);
  return training_.step();
}

void Recorder::unwatched(const std::string& what, bool whole) {
  while_recording([&] { journal_writer().add_gap(what, whole); });
}

}  // namespace whynan
