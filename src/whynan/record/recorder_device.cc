// The recorder's side of ops and tensors on a device.

#include <algorithm>
#include <cstdlib>

#include "whynan/base/error.h"
#include "whynan/record/recorder.h"

namespace whynan {

int host_deferral() {
  const char* setting = std::getenv("WHYNAN_DEFER");
  return setting != nullptr ? std::strtol(setting, nullptr, 10) : 0;
}

void Recorder::use_streams(StreamOf stream_of) {
  const std::lock_guard lock(mutex_);
  stream_of_ = stream_of;
}

void Recorder::use_backend(std::unique_ptr<device::Backend> backend) {
  const std::lock_guard lock(mutex_);
  stand_in_ = std::move(backend);
}

void Recorder::start_device_ops() try {
  if (!stand_in_ && host_deferral() > 0) stand_in_ = device::make_host_backend(host_deferral());
  device::Backend& backend = stand_in_ ? *stand_in_ : device::cuda_backend();
  if (!stand_in_ && stream_of_ == nullptr)
    throw Error("this build of the framework does not tell its streams");
  device_ops_ = std::make_unique<DeviceOps>(
      lineage_, [this]() -> JournalWriter& { return journal_writer(); }, backend,
      stand_in_ ? nullptr : stream_of_);
  defers_ = true;
  copy_source_.backend = &backend;
  copy_source_.stream_of = stand_in_ ? nullptr : stream_of_;
} catch (const Error& error) {
  device_failure_ = std::string("tensors on a GPU: ") + error.what();
}

bool Recorder::can_probe(std::span<const Operand> inputs, std::span<const Operand> outputs) {
  if (has_parents_gpu_) return false;
  if (!device_ops_ && device_failure_.empty()) start_device_ops();
  if (device_ops_ && !device_ops_->is_capturing(inputs) && !device_ops_->is_capturing(outputs)) return true;
  journal_writer().add_gap(device_ops_ ? "ops inside CUDA graphs" : device_failure_, !device_ops_);
  // What they held says nothing of what they will.
  for (const Operand& output : outputs) {
    TrackedStorage& storage = tracked(output);
    storage.late.reset();
    storage.taint.reset();
    storage.outlook = {.replayed = true};
    storage.scanned = false;
  }
  return false;
}

void Recorder::sync_to_host(TrackedStorage& storage) {
  if (device_ops_) device_ops_->backlog().catch_up(storage.ticket);
  Storage& late = *(storage.former_late = std::move(storage.late));
  late.id = storage.id;
  late.weight = storage.weight;
  static_cast<Storage&>(storage) = std::move(late);
  storage.outlook = {.replayed = storage.outlook.replayed};
}

bool Recorder::bring_to_host(HostCopies& copies, std::span<Operand> inputs, std::span<Operand> outputs,
                             bool must) {
  if (!copy_source_.is_on && !must) return false;
  bool has_device = false;
  while_recording([&] {
    if (!has_parents_gpu_ && !device_ops_ && device_failure_.empty()) start_device_ops();
    has_device = device_ops_ != nullptr;
  });
  if (!has_device || !copies.take(copy_source_, inputs, outputs, must)) return false;
  // The device has just been waited for, so this costs nothing, and keeps lineage in the program's order.
  while_recording([&] { device_ops_->backlog().advance(); });
  return true;
}

bool Recorder::check_on_device(std::span<Operand> tensors, bool only_with_origins) {
  bool is_checked = false;
  while_recording([&] {
    enrol(tensors);
    if (!device_ops_ && !can_probe({}, {})) return;
    if (device_ops_->is_capturing(tensors)) return;
    sync_to_host(tensors);
    std::vector<Operand*> wanted;
    std::vector<Operand> copies;
    for (Operand& tensor : tensors) {
      if (!tensor.is_on_device()) continue;
      tensor.health = {};
      if (only_with_origins && !tensor.storage->taint) continue;
      wanted.push_back(&tensor);
      copies.push_back(tensor);
    }
    device_ops_->measure(copies, [&](std::span<const Operand> measured) {
      for (size_t index = 0; index < wanted.size(); ++index) wanted[index]->health = measured[index].health;
    });
    device_ops_->backlog().catch_up(UINT64_MAX);
    sync_to_host(copies);
    note_failure();
    is_checked = device_ops_->backlog().failure().empty();
  });
  return is_checked;
}

void Recorder::with_storage(const Operand& tensor, const std::function<void(Storage&)>& work) {
  const std::lock_guard lock(mutex_);
  sync_to_host({&tensor, 1});
  work(*tensor.storage);
}

void Recorder::note_finite(TrackedStorage& storage, bool is_whole) {
  const auto note = [is_whole](Storage& known) {
    if (is_whole) known.taint.reset();
    if (known.taint) known.taint->note_finite_write();
    known.scanned = known.scanned || is_whole;
  };
  while_recording([&] {
    storage.outlook = {.scanned = is_whole, .written_whole = is_whole};
    if (!storage.late || !device_ops_) return note(storage);
    storage.ticket = device_ops_->backlog().then([note, late = storage.late] { note(*late); });
  });
}

// A host op's event waits for those of the ops before it, so that the trace stays in order.
void Recorder::add_event(const EventView& view) {
  advance();
  if (!device_ops_ || device_ops_->backlog().is_empty()) return journal_writer().add_event(view);
  Event event{view.sequence, view.site, view.step, {view.inputs.begin(), view.inputs.end()}};
  for (const OutputView& output : view.outputs) {
    event.outputs.push_back({output.value, output.dtype, Shape(output.shape.begin(), output.shape.end()),
                             *output.health, output.hash});
    if (output.histogram != nullptr) event.outputs.back().histogram = *output.histogram;
  }
  device_ops_->backlog().then([this, event = std::move(event)] { journal_writer().add_event(event); });
}

std::shared_ptr<PendingDeviceOp> Recorder::before_on_device(const CapturedOp& op) {
  std::shared_ptr<PendingDeviceOp> started;
  while_recording([&] {
    OpCall call = prepare(op);
    if (!can_skip(op, call) && can_probe(op.inputs, {})) started = device_ops_->before(call);
  });
  return started;
}

void Recorder::after_on_device(const CapturedOp& op, std::shared_ptr<PendingDeviceOp> started) {
  while_recording([&] {
    if (skip(op)) return;
    OpCall call = next_call(op);
    const bool is_full = options_.level == Level::kFull;
    const device::Depth depth =
        is_full || measurements_.context.is_sampled_step ? device::Depth::kSummary : device::Depth::kCheck;
    if (!can_probe(op.inputs, op.outputs)) return;
    const bool has_event = is_watched(op, call.moment);
    if (!has_event) count_left_out(1);
    device_ops_->after(call, std::move(started), depth, is_full, has_event);
  });
}

void Recorder::failed_on_device(const CapturedOp& op) {
  while_recording([&] {
    OpCall call = prepare(op);
    if (can_probe(op.inputs, {})) device_ops_->failed(call);
  });
}

void Recorder::launch() {
  while_recording([&] { advance(); });
}

void Recorder::advance() {
  if (!device_ops_) return;
  results_ticker_.start();
  device_ops_->backlog().launch();
  device_ops_->backlog().advance();
  note_failure();
}

void Recorder::take_arrived_results() {
  // A thread that has the lock takes them itself, or is about to fork.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (lock && recording_ && device_ops_) device_ops_->backlog().advance();
}

void Recorder::note_failure() {
  const std::string& failure = device_ops_->backlog().failure();
  if (!failure.empty()) journal_writer().add_gap("ops on a GPU, since " + failure, true);
}

void Recorder::catch_up() {
  while_recording([&] { wait_for_devices(); });
}

void Recorder::wait_for_devices() {
  if (!device_ops_ || !recording_) return;
  // A stream can hang, as on a collective whose peer has died, and the program must still be able to end.
  constexpr std::chrono::minutes kPatience(2);
  device_ops_->backlog().finish(kPatience);
  is_owed_results_ = !device_ops_->backlog().is_empty();
  note_failure();
}

void Recorder::judge_again(std::shared_ptr<HeldTensors> tensors, uint32_t stack, const std::string& op) {
  while_recording([&] {
    if (device_ops_) device_ops_->judge_again(std::move(tensors), sink_moment(stack, op));
  });
}

void Recorder::scaler_stepped(int64_t step, std::span<Operand> tensors) {
  while_recording([&] {
    enrol(tensors);
    const auto note = [this, step](std::span<const double> values) {
      if (std::any_of(values.begin() + 1, values.end(), [](double flag) { return flag != 0; }))
        training_.scaler_skipped(step, values[0]);
    };
    if (std::none_of(tensors.begin(), tensors.end(), std::mem_fn(&Operand::is_on_device))) {
      std::vector<double> values;
      for (const Operand& tensor : tensors) values.push_back(load_at(tensor.view, 0));
      note(values);
    } else if (can_probe(tensors, {})) {
      device_ops_->measure(tensors, [note](std::span<const Operand> measured) {
        std::vector<double> values;
        for (const Operand& tensor : measured) values.push_back(tensor.health.largest);
        note(values);
      });
      advance();
    }
  });
}

}  // namespace whynan
