// Decides for each op whether it is captured, taped or watched.

#include <c10/core/impl/VirtualGuardImpl.h>

#include "alarms.h"
#include "hazards.h"
#include "sink_scan.h"

namespace whynan::torch_adapter::sentinel {
namespace {

constexpr int64_t kOpsBetweenTries = 256;
// More than an optimizer takes, so that an update stays watched to its end.
constexpr int64_t kLeastOpsOutsidePasses = 16384;

// A look at a device's tensor waits for the device.
bool are_on_host(Tensors tensors) {
  return host_device == 0 && std::all_of(tensors.begin(), tensors.end(), std::mem_fn(&at::Tensor::is_cpu));
}

bool is_large_upload(const Arguments& copy) {
  constexpr int64_t kLeastElements = 1 << 18;
  const auto sources = inputs_of(copy, is_read);
  return sources.size() == 1 && sources[0].is_cpu() && sources[0].numel() >= kLeastElements;
}

// A loss or a metric, which the program may read only when the step is over.
bool is_bad_scalar(const at::Tensor& tensor) {
  if (tensor.numel() != 1 || !is_plain(tensor) || !are_on_host(tensor)) return false;
  if (tensor.scalar_type() == at::kFloat && has_memory(*tensor.unsafeGetTensorImpl()))
    return !std::isfinite(*static_cast<const float*>(tensor.const_data_ptr()));
  return !are_sound(kWhynanAnyNonFinite, tensor);
}

// A weight is checked after each update anyway.
void flag_if_lent(const at::Tensor& written, uint32_t /*lane*/) {
  if (!written.is_cuda() || (written.requires_grad() && written.is_leaf())) return;
  std::unique_lock lock(shared->mutex);
  if (!shared->lent.contains(written.storage().unsafeGetStorageImpl())) return;
  lock.unlock();
  flags().add(kWhynanInResult, written);
}

}  // namespace

// An op on the host, or on a stream of another thread's, runs during a capture too, and is watched.
bool Call::start_capturing() {
  std::optional<c10::Device> gpu = gpu_of(arguments_);
  arguments_.for_each_input([&](const at::Tensor& input, uint32_t) {
    if (input.is_cuda()) gpu = input.device();
  });
  if (!gpu) return false;
  const auto current = [] { return c10::impl::VirtualGuardImpl(c10::kCUDA).getDevice(); };
  if (!rules().is_capturing((gpu->has_index() ? *gpu : current()).index())) return false;
  const std::lock_guard lock(shared->mutex);
  if (shared->graph) shared->graph->prepare(arguments_);
  return true;
}

Call::Call(const c10::OperatorHandle& op, const Arguments& arguments, ThreadState& thread)
    : op_(op), arguments_(arguments), is_only_shadowed_(thread.is_only_shadowed) {
  if (is_on && shared->is_capturing) or_disable([&] { is_captured_ = start_capturing(); });
  if (is_captured_ || is_only_shadowed_) {
    taped_.emplace(thread, arguments.is_differentiable_write());
    return;
  }
  if (is_on && shared->is_taping) {
    or_disable([&] {
      if (start_taping()) taped_.emplace(thread, arguments.is_differentiable_write());
    });
  }
  if (taped_) return;
  if (tapes_only_devices && shared->is_taping) or_disable([&] { save_for_replay(false); });
  watched_.emplace(op, arguments, thread);
}

// False if the tape had to end, since a replay could not start from what the op overwrites.
bool Call::save_for_replay(bool is_taped) {
  if (!arguments_.plan.writes) return true;
  arguments_.for_each_written([](const at::Tensor& tensor, uint32_t) { flags().before_write(tensor); });
  std::unique_lock lock(shared->mutex);
  if (!shared->tape ||
      shared->tape->save_for_replay(arguments_, is_taped, running_node() != 0) == Tape::Unsaved::kNothing)
    return true;
  lock.unlock();
  end_tape(take_tape(), {});
  recall_nodes();
  shared->follows_backward = true;  // so the next op of a pass starts another
  return false;
}

// False if the op is to be watched after all.
bool Call::start_taping_on_device() {
  const OpPlan& plan = arguments_.plan;
  // A sampler asserts on NaN, and no flag can be read after that.
  const bool is_due =
      plan.treatment == kWhynanEscapes || (plan.treatment == kWhynanJudgesNan && plan.is_random);
  if (is_due) {
    const auto inputs = inputs_of(arguments_, is_read);
    if (!inputs.empty() && !look(kWhynanAnyNonFinite, inputs)) return false;
  } else {
    const auto hazards = hazards_of(arguments_);
    // A number from the host is looked at there.
    if (!hazards.empty() && !are_sound_on_host(kWhynanAnyNonFinite, hazards)) return wake(), false;
    flags().add(kWhynanInHazard, hazards);
  }
  return save_for_replay(true);
}

bool Call::start_taping() {
  const OpPlan& plan = arguments_.plan;
  if (plan.treatment == kWhynanIntroduces) return false;
  const std::optional<c10::Device> gpu = gpu_of(arguments_);
  // The program may be about to load another model.
  const bool is_upload = plan.treatment == kWhynanCasts && !gpu && is_large_upload(arguments_);
  if (is_upload || (gpu && plan.treatment == kWhynanAllocates)) {
    std::unique_lock lock(shared->mutex);
    const bool must_let_go = shared->tape && shared->tape->holds_dropped_memory(!is_upload);
    lock.unlock();
    if (must_let_go && !end_tape(take_tape(), {})) return false;
    if (must_let_go) start_tape();
  }
  if ((tapes_only_devices && !gpu) || !Tape::can_hold(arguments_)) {
    // What the tape has made must have its origins before a watched op reads it.
    auto inputs = inputs_of(arguments_, plan.treatment == kWhynanCasts ? is_read : is_read_or_written);
    if (tapes_only_devices)
      inputs.erase(std::remove_if(inputs.begin(), inputs.end(), std::mem_fn(&at::Tensor::is_cpu)),
                   inputs.end());
    if (!inputs.empty()) look(kWhynanNewInState, inputs);
    return false;
  }
  if (gpu) {
    flags().note_stream(*gpu);
    if (!start_taping_on_device()) return false;
  }
  if (!gpu && plan.treatment == kWhynanEscapes && !look(kWhynanAnyNonFinite, inputs_of(arguments_, is_read)))
    return false;
  if (plan.treatment == kWhynanJudgesNan) {
    const auto inputs = inputs_of(arguments_, plan.is_random ? is_read : is_read_or_written);
    if (are_on_host(inputs) && !look(kWhynanNanAlone, inputs)) return false;
  }
  if (!plan.writes && !plan.is_random) return true;
  const std::lock_guard lock(shared->mutex);
  if (shared->tape) preparation_ = shared->tape->prepare(arguments_);
  return true;
}

void Call::finish(Results results) {
  if (watched_) {
    watched_->finish(results);
  } else {
    taped_facts_ = taped_->close(current_stack(), running_node());
  }
  if (is_on && !is_only_shadowed_)
    or_disable([&] { watched_ ? finish_watching(results) : finish_taping(results); });
}

void Call::finish_taping(Results results) {
  const CallFacts& facts = taped_facts_;
  if (is_captured_) {
    const std::lock_guard lock(shared->mutex);
    if (shared->graph) shared->graph->append(op_, arguments_, results, facts);
    return;
  }
  flags().add(kWhynanInHazard, hazards_among(results, arguments_.plan));
  if (arguments_.plan.writes && shared->has_lent) arguments_.for_each_written(flag_if_lent);
  bool is_full = false;
  if (const std::lock_guard lock(shared->mutex); shared->tape) {
    shared->tape->append(op_, arguments_, results, facts, preparation_);
    is_full = shared->tape->is_full();
  }
  if (!results.empty() && results[0].isTensor() && results[0].toTensor().defined()) {
    const at::Tensor& result = results[0].toTensor();
    // An op with no tensor to read writes a literal.
    if (is_bad_scalar(result) && !inputs_of(arguments_, is_read).empty())
      return raise_alarm(take_tape(), result);
    if (arguments_.plan.treatment == kWhynanCasts && c10::isIntegralType(result.scalar_type(), false)) {
      const auto inputs = inputs_of(arguments_, is_read);
      if (are_on_host(inputs) && !look(kWhynanNanAlone, inputs)) return;
    }
  }
  if (is_full && end_tape(take_tape(), {})) start_tape();
}

void Call::finish_watching(Results results) {
  if (shared->is_taping) {
    c10::SmallVector<at::Tensor, 4> outputs;
    const auto add = [&](const at::Tensor& output, uint32_t) { outputs.push_back(output); };
    arguments_.for_each_result(op_, results, add);
    arguments_.for_each_written(add);
    if (const std::lock_guard lock(shared->mutex); shared->tape) {
      for (const at::Tensor& output : outputs) {
        shared->tape->retire(output);
        if (arguments_.plan.treatment == kWhynanIntroduces) shared->tape->note_arrival(output);
      }
      if (watched_->is_differentiable()) shared->tape->note_leaves(arguments_);
    }
    // A NaN from outside may wait for several steps, and the tape for none.
    if (!tapes_only_devices && watched_->holds_origins() && are_on_host(outputs) &&
        !are_sound(kWhynanNanAlone, outputs))
      wake();
    return;
  }
  const int64_t ops = ++shared->watched_ops;
  // With no optimizer to say so, or with several passes to a step, a pass starts with its first node.
  const bool starts_pass = watched_->is_differentiable() && shared->follows_backward.exchange(false);
  if (!(starts_pass || ops % kOpsBetweenTries == 0) || running_node() != 0) return;
  if (starts_pass) shared->watched_ops = 0;
  if ((!starts_pass && ops < kLeastOpsOutsidePasses) || !rules().may_skip_checks(starts_pass ? 0 : ops))
    return;
  start_tape();
  if (const std::lock_guard lock(shared->mutex); shared->tape) shared->tape->note_leaves(arguments_);
}

void Call::fail() {
  if (is_captured_ || is_only_shadowed_) return;
  if (!watched_) {
    or_disable([&] { look(kWhynanAnyNonFinite, inputs_of(arguments_, is_read_or_written)); });
    if (shared->is_taping) return;
    watched_.emplace(op_, arguments_, taped_->close(current_stack(), running_node()));
  }
  watched_->fail();
}

}  // namespace whynan::torch_adapter::sentinel
