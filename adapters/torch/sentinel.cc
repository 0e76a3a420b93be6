#include "sentinel.h"

#include <pthread.h>

#include "replay.h"
#include "sink_scan.h"
#include "tensors.h"

namespace whynan::torch_adapter::sentinel {
namespace {

constexpr int64_t kOpsBetweenTries = 256;
// More than an optimizer takes, so that an update stays watched to its end.
constexpr int64_t kLeastOpsOutsidePasses = 16384;
// A graph may outlive its tape, as a generator's does while its discriminator is updated.
constexpr size_t kTapesRemembered = 4;

using TapePtr = std::unique_ptr<Tape>;

// Nothing is freed under the lock: the last use of a tensor may need the GIL.
struct Shared {
  std::mutex mutex;
  TapePtr tape;  // null while every op is watched
  TapePtr spare;
  std::array<std::vector<WhynanCall>, kTapesRemembered> earlier_nodes;
  size_t tapes = 0;
  std::vector<const void*> checked_gradients;  // sorted; as of the last watched op
  std::atomic<bool> is_taping = false;
  std::atomic<bool> follows_backward = false;
  std::atomic<int64_t> watched_ops = 0;  // in a row
};

Shared* shared = nullptr;  // never destroyed: other threads may run ops while the process exits
thread_local bool is_hiding_update = false;

const WhynanSentinelApi& rules() { return *api->sentinel(); }

// From here on every op is watched.
TapePtr take_tape() {
  const std::lock_guard lock(shared->mutex);
  if (!shared->is_taping.exchange(false)) return nullptr;
  shared->watched_ops = 0;
  forget_unpinned_records();
  return std::move(shared->tape);
}

void put_away(TapePtr tape) {
  tape->clear();
  const std::lock_guard lock(shared->mutex);
  if (!shared->spare) shared->spare = std::move(tape);
}

void start_tape() {
  const std::lock_guard lock(shared->mutex);
  shared->follows_backward = false;
  if (shared->tape || !is_on) return;
  shared->tape = shared->spare ? std::move(shared->spare) : std::make_unique<Tape>();
  shared->checked_gradients.clear();
  shared->is_taping = true;
}

void recall_nodes() {
  std::vector<WhynanCall> calls;
  {
    const std::lock_guard lock(shared->mutex);
    for (std::vector<WhynanCall>& nodes : shared->earlier_nodes) {
      calls.insert(calls.end(), nodes.begin(), nodes.end());
      nodes.clear();
    }
  }
  for (const WhynanCall& call : calls) rules().recall(&call);
}

void raise_alarm(TapePtr tape, Tensors suspects) {
  rules().alarmed();
  recall_nodes();
  const bool is_whole = tape && replay(*tape);
  bool has_failed_to_recur = false;
  for (const at::Tensor& tensor : suspects) {
    if (are_sound(kWhynanAnyNonFinite, tensor)) continue;
    const bool was_replayed = is_whole && is_plain(tensor) && tape->covers(tensor);
    has_failed_to_recur |= !account_for(tensor, was_replayed) && was_replayed;
  }
  // Then the replay says nothing of what the program's other tensors hold.
  if (has_failed_to_recur) forget_unpinned_records();
  if (tape) put_away(std::move(tape));
}

bool look(WhynanLook kind, Tensors tensors) {
  if (are_sound(kind, tensors)) return true;
  raise_alarm(take_tape(), tensors);
  return false;
}

// False if a sink was bad.
bool end_tape(TapePtr tape, Tensors gradients) {
  if (!tape) return true;
  std::vector<at::Tensor> written = tape->written_parts();
  // Gradients that add up over several passes are among them.
  std::erase_if(written, [&](const at::Tensor& part) {
    return std::any_of(gradients.begin(), gradients.end(), [&](const at::Tensor& gradient) {
      return is_plain(gradient) && gradient.is_alias_of(part) && gradient.numel() >= part.numel();
    });
  });
  if (!are_sound(kWhynanInGradients, gradients) || !are_sound(kWhynanNewInState, written)) {
    written.insert(written.end(), gradients.begin(), gradients.end());
    raise_alarm(std::move(tape), written);
    return false;
  }
  if (tape->has_lost_memory()) disable("a program that frees the memory under its tensors");
  if (!tape->is_empty()) {
    rules().skipped_checks();
    const std::lock_guard lock(shared->mutex);
    std::vector<WhynanCall>& nodes = shared->earlier_nodes[shared->tapes++ % kTapesRemembered];
    nodes.clear();
    tape->list_nodes(nodes);
  }
  put_away(std::move(tape));
  return true;
}

// If an optimizer raised, its end was never reported.
void stop_hiding() {
  if (std::exchange(is_hiding_update, false)) c10::impl::tls_set_dispatch_key_included(kKey, true);
}

// Python tensors hide their values. Those of torch.func do so only for a while, so the tape just goes on.
bool are_readable(Tensors tensors) {
  bool readable = true;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.key_set().has(c10::DispatchKey::Python)) disable("a tensor subclass, such as DTensor");
    readable = readable && !is_wrapped(tensor);
  }
  return readable;
}

c10::SmallVector<void*, 32> records_of(Tensors tensors) {
  c10::SmallVector<void*, 32> records;
  const std::lock_guard lock(storage_mutex());
  for (const at::Tensor& tensor : tensors) {
    WhynanOperand operand;
    records.push_back(is_plain(tensor) && describe(tensor, false, operand) ? operand.storage : nullptr);
  }
  return records;
}

template <class Wanted>
c10::SmallVector<at::Tensor, 4> inputs_of(const Arguments& arguments, const Wanted& wanted) {
  c10::SmallVector<at::Tensor, 4> inputs;
  for (size_t index = 0; index < arguments.values.size(); ++index) {
    if (!wanted(arguments.role(index))) continue;
    for_each_tensor(arguments.values[index],
                    [&](const at::Tensor& input, uint32_t) { inputs.push_back(input); });
  }
  return inputs;
}

bool is_read(Role role) { return role == kRead; }
bool is_read_or_written(Role role) { return role == kRead || role == kWritten; }

// A look at a device's tensor waits for the device.
bool are_on_host(Tensors tensors) {
  return host_device == 0 && std::all_of(tensors.begin(), tensors.end(), std::mem_fn(&at::Tensor::is_cpu));
}

// A loss or a metric, which the program may read only when the step is over.
bool is_bad_scalar(const at::Tensor& tensor) {
  if (tensor.numel() != 1 || !is_plain(tensor) || !are_on_host(tensor)) return false;
  if (tensor.scalar_type() == at::kFloat && has_memory(*tensor.unsafeGetTensorImpl()))
    return !std::isfinite(*static_cast<const float*>(tensor.const_data_ptr()));
  return !are_sound(kWhynanAnyNonFinite, tensor);
}

// A failure of the tape only ends the tape, and never reaches the program.
template <class Work>
void or_disable(const Work& work) {
  try {
    work();
  } catch (const std::exception&) {
    const TapePtr torn = take_tape();
    disable("this program, whose ops could not be taped");
  }
}

}  // namespace

void start(bool on) {
  if (shared == nullptr) {
    shared = new Shared;
    // The parent's tape is left where it is: its tensors may be on a device.
    pthread_atfork(nullptr, nullptr, [] { shared = new Shared; });
  }
  stop_hiding();
  if (TapePtr tape = take_tape()) put_away(std::move(tape));
  for (std::vector<WhynanCall>& nodes : shared->earlier_nodes) nodes.clear();
  shared->watched_ops = 0;
  rules().start(on);
  is_on = on;
  skip_checks_if_due();
}

void disable(const char* why) {
  if (!is_on.exchange(false)) return;
  std::fprintf(stderr, "whynan: --level sentinel cannot replay %s, so every op is watched\n", why);
  wake();
}

void wake() {
  stop_hiding();
  if (TapePtr tape = take_tape()) raise_alarm(std::move(tape), {});
}

void skip_checks_if_due() {
  if (!is_on || shared->is_taping) return;
  shared->watched_ops = 0;
  if (rules().may_skip_checks(0)) start_tape();
}

void settle() { end_tape(take_tape(), {}); }

bool check(Tensors sinks) {
  stop_hiding();
  are_readable(sinks);
  return !is_on || look(kWhynanAnyNonFinite, sinks);
}

bool before_backward(Tensors roots) {
  const bool is_sound = check(roots);
  if (!shared->is_taping) recall_nodes();
  if (const std::lock_guard lock(shared->mutex); shared->tape) shared->tape->note_leaves_under(roots);
  return is_sound;
}

bool after_backward(Tensors given, bool keeps_graph) {
  if (!is_on) return true;
  std::vector<at::Tensor> gradients = given.vec();
  std::vector<at::Tensor> weights;
  if (const std::lock_guard lock(shared->mutex); shared->tape) weights = shared->tape->leaves();
  for (const at::Tensor& weight : weights) {
    if (weight.grad().defined()) gradients.push_back(weight.grad());
  }
  if (!are_readable(gradients) || keeps_graph) return !shared->is_taping || look(kWhynanAnyNonFinite, given);
  shared->follows_backward = true;
  TapePtr tape = take_tape();
  if (!tape) return true;
  const bool is_sound = end_tape(std::move(tape), gradients);
  rules().note_backward(records_of(weights).data(), weights.size(), records_of(gradients).data(),
                        gradients.size());
  if (!is_sound) return false;
  const std::lock_guard lock(shared->mutex);
  for (const at::Tensor& gradient : gradients)
    shared->checked_gradients.push_back(gradient.unsafeGetTensorImpl());
  std::sort(shared->checked_gradients.begin(), shared->checked_gradients.end());
  return true;
}

bool before_update(Tensors weights, bool is_ordinary) {
  stop_hiding();
  if (!are_readable(weights) || !is_on) return wake(), false;
  std::vector<at::Tensor> gradients;
  {
    const std::lock_guard lock(shared->mutex);
    std::vector<const void*>& checked = shared->checked_gradients;
    if (shared->watched_ops > 0) checked.clear();
    for (const at::Tensor& weight : weights) {
      const at::Tensor& gradient = weight.grad();
      if (gradient.defined() &&
          !std::binary_search(checked.begin(), checked.end(), gradient.unsafeGetTensorImpl()))
        gradients.push_back(gradient);
    }
    checked.clear();
  }
  TapePtr tape = take_tape();
  if (tape ? !end_tape(std::move(tape), gradients) : !are_sound(kWhynanInGradients, gradients)) return false;
  if (!is_ordinary || !rules().may_hide_update() || !c10::impl::tls_is_dispatch_key_included(kKey))
    return false;
  c10::impl::tls_set_dispatch_key_included(kKey, false);
  return is_hiding_update = true;
}

bool after_update(Tensors weights, Tensors state) {
  stop_hiding();
  forget_unpinned_records();
  const bool are_weights_sound = look(kWhynanInWeights, weights);
  return look(kWhynanNewInState, state) && are_weights_sound;
}

// It is never repeated. What it sends must have its origins by now, and what it brings is read as it is.
void before_collective(const Arguments& arguments) {
  if (!shared->is_taping) return;
  or_disable([&] {
    look(kWhynanNewInState, inputs_of(arguments, is_read_or_written));
    const std::lock_guard lock(shared->mutex);
    if (shared->tape)
      arguments.for_each_written([](const at::Tensor& tensor, uint32_t) { shared->tape->retire(tensor); });
  });
}

Call::Call(const c10::OperatorHandle& op, const Arguments& arguments, ThreadState& thread)
    : op_(op), arguments_(arguments) {
  if (is_on && shared->is_taping) {
    or_disable([&] {
      if (start_taping()) taped_.emplace(thread, arguments.is_differentiable_write());
    });
  }
  if (!taped_) watched_.emplace(op, arguments, thread);
}

bool Call::start_taping() {
  const OpPlan& plan = arguments_.plan;
  if (plan.treatment == kWhynanIntroduces) return false;
  if (!Tape::can_hold(arguments_))
    return look(kWhynanNewInState, inputs_of(arguments_, is_read_or_written)), false;
  if (plan.treatment == kWhynanEscapes && !look(kWhynanAnyNonFinite, inputs_of(arguments_, is_read)))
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
  if (watched_) watched_->finish(results);
  if (is_on) or_disable([&] { watched_ ? finish_watching(results) : finish_taping(results); });
}

void Call::finish_taping(Results results) {
  const CallFacts facts = taped_->close(current_stack(), running_node());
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
    if (watched_->holds_origins() && are_on_host(outputs) && !are_sound(kWhynanNanAlone, outputs)) wake();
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

void Call::fail(const c10::Error& error) {
  if (!watched_) {
    or_disable([&] { look(kWhynanAnyNonFinite, inputs_of(arguments_, is_read_or_written)); });
    if (shared->is_taping) return;
    watched_.emplace(op_, arguments_, taped_->close(current_stack(), running_node()));
  }
  watched_->fail(error);
}

}  // namespace whynan::torch_adapter::sentinel
