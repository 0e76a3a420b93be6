// The recorder's side of ops and tensors on a device.

#include <algorithm>
#include <cstdlib>

#include "whynan/base/error.h"
#include "whynan/capture/recorder.h"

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

void Recorder::start_remote() try {
  if (!stand_in_ && host_deferral() > 0) stand_in_ = device::make_host_backend(host_deferral());
  device::Backend& backend = stand_in_ ? *stand_in_ : device::cuda_backend();
  if (!stand_in_ && stream_of_ == nullptr)
    throw Error("this build of the framework does not tell its streams");
  remote_ = std::make_unique<RemoteOps>(
      lineage_, [this]() -> JournalKeeper& { return keeper(); }, backend, stand_in_ ? nullptr : stream_of_);
  defers_ = true;
} catch (const Error& error) {
  no_remote_ = std::string("tensors on a GPU: ") + error.what();
}

bool Recorder::can_probe(std::span<const Operand> inputs, std::span<const Operand> outputs) {
  if (has_parents_gpu_) return false;
  if (!remote_ && no_remote_.empty()) start_remote();
  if (remote_ && !remote_->is_capturing(inputs) && !remote_->is_capturing(outputs)) return true;
  keeper().add_gap(remote_ ? "ops inside CUDA graphs" : no_remote_, !remote_);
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

void Recorder::bring_home(std::span<const Operand> operands) {
  for (const Operand& operand : operands) {
    if (operand.storage == nullptr || !tracked(operand).late) continue;
    TrackedStorage& storage = tracked(operand);
    if (remote_) remote_->backlog().catch_up(storage.ticket);
    const std::shared_ptr<Storage> late = std::move(storage.late);
    late->id = storage.id;
    late->weight = storage.weight;
    static_cast<Storage&>(storage) = std::move(*late);
  }
}

// A host op's event waits for those of the ops before it, so that the trace stays in order.
void Recorder::add_event(const EventView& view) {
  advance();
  if (!remote_ || remote_->backlog().is_empty()) return keeper().add_event(view);
  Event event{view.sequence, view.site, view.step, {view.inputs.begin(), view.inputs.end()}};
  for (const OutputView& output : view.outputs) {
    event.outputs.push_back({output.value, output.dtype, Shape(output.shape.begin(), output.shape.end()),
                             *output.health, output.hash});
    if (output.histogram != nullptr) event.outputs.back().histogram = *output.histogram;
  }
  remote_->backlog().then([this, event = std::move(event)] { keeper().add_event(event); });
}

std::shared_ptr<LateOp> Recorder::before_remote(const CapturedOp& op) {
  std::shared_ptr<LateOp> started;
  while_recording([&] {
    OpCall call = prepare(op);
    if (!can_skip(op, call) && can_probe(op.inputs, {})) started = remote_->before(call);
  });
  return started;
}

void Recorder::after_remote(const CapturedOp& op, std::shared_ptr<LateOp> started) {
  while_recording([&] {
    if (skip(op)) return;
    OpCall call = next_call(op);
    const bool is_full = options_.level == Level::kFull;
    const device::Depth depth = is_full || sampling_ ? device::Depth::kSummary : device::Depth::kCheck;
    if (!can_probe(op.inputs, op.outputs)) return;
    const bool has_event = is_watched(op, call.moment);
    if (!has_event) count_left_out(1);
    remote_->after(call, std::move(started), depth, is_full, has_event);
  });
}

void Recorder::failed_remote(const CapturedOp& op, std::string_view message) {
  while_recording([&] {
    OpCall call = prepare(op);
    if (can_probe(op.inputs, {})) remote_->failed(call, std::string(message));
  });
}

void Recorder::launch() {
  while_recording([&] { advance(); });
}

void Recorder::advance() {
  if (!remote_) return;
  remote_->backlog().launch();
  remote_->backlog().advance();
  note_failure();
}

void Recorder::note_failure() {
  const std::string& failure = remote_->backlog().failure();
  if (!failure.empty()) keeper().add_gap("ops on a GPU, since " + failure, true);
}

void Recorder::catch_up() {
  while_recording([&] { wait_for_devices(); });
}

void Recorder::wait_for_devices() {
  if (!remote_ || !recording_) return;
  remote_->backlog().catch_up();
  note_failure();
}

void Recorder::judge_again(std::shared_ptr<HeldTensors> tensors, uint32_t stack, const std::string& op) {
  while_recording([&] {
    if (remote_) remote_->judge_again(std::move(tensors), sink_moment(stack, op));
  });
}

void Recorder::scaler_stepped(int64_t step, std::span<Operand> tensors) {
  while_recording([&] {
    enrol(tensors);
    const auto note = [this, step](std::span<const double> values) {
      if (std::any_of(values.begin() + 1, values.end(), [](double flag) { return flag != 0; }))
        keeper().add_loss_scale({step, values[0], true});
    };
    if (std::none_of(tensors.begin(), tensors.end(), std::mem_fn(&Operand::is_remote))) {
      std::vector<double> values;
      for (const Operand& tensor : tensors) values.push_back(load_at(tensor.view, 0));
      note(values);
    } else if (can_probe(tensors, {})) {
      remote_->measure(tensors, note);
      advance();
    }
  });
}

}  // namespace whynan
