#include "sentinel.h"

#include <ATen/Context.h>
#include <pthread.h>

#include "alarms.h"
#include "hazards.h"
#include "kernels.h"
#include "rewind.h"
#include "shadow.h"
#include "sink_scan.h"
#include "tensors.h"

namespace whynan::torch_adapter::sentinel {
namespace {

thread_local bool is_hiding_update = false;

// If an optimizer raised, its end was never reported.
void stop_hiding() {
  if (!std::exchange(is_hiding_update, false)) return;
  c10::impl::tls_set_dispatch_key_included(kKey, true);
  is_thread_only_shadowed() = false;
}

// A subclass such as DTensor hides its values, so all that the tape has made is checked in its place.
bool has_subclass(Tensors tensors) {
  return std::ranges::any_of(
      tensors, [](const at::Tensor& tensor) { return tensor.key_set().has(c10::DispatchKey::Python); });
}

// The tensors of torch.func hide theirs only for a while, so the tape just goes on.
bool are_readable(Tensors tensors) { return std::ranges::none_of(tensors, is_wrapped); }

c10::SmallVector<void*, 32> records_of(Tensors tensors) {
  c10::SmallVector<void*, 32> records;
  const std::lock_guard lock(storage_mutex());
  for (const at::Tensor& tensor : tensors) {
    WhynanOperand operand;
    records.push_back(is_plain(tensor) && describe(tensor, false, operand) ? operand.storage : nullptr);
  }
  return records;
}

}  // namespace

void start(bool on, bool only_devices) {
  if (shared == nullptr) {
    shared = new Shared;
    // The parent's tape is left where it is: its tensors may be on a device.
    pthread_atfork(nullptr, nullptr, [] {
      shared = new Shared;
      if (tapes_only_devices) is_on = false;
    });
  }
  stop_hiding();
  if (TapePtr tape = take_tape()) put_away(std::move(tape));
  for (std::vector<WhynanCall>& nodes : shared->earlier_nodes) nodes.clear();
  shared->watched_ops = 0;
  flags().clear();
  take_flagged_roots();
  tapes_only_devices = only_devices;
  Tape::follows_host_results = false;
  rules().start(on, only_devices);
  is_on = on;
  skip_checks_if_due();
}

void disable(const char* why) {
  if (!is_on.exchange(false)) return;
  if (tapes_only_devices) {
    stop_hiding();
    settle();
  } else {
    std::fprintf(stderr, "whynan: --level sentinel cannot replay %s, so every op is watched\n", why);
    wake();
  }
  rules().disabled();
}

void wake() {
  stop_hiding();
  if (TapePtr tape = take_tape()) raise_alarm(std::move(tape), {});
}

void skip_checks_if_due() {
  stop_hiding();
  if (!is_on || shared->is_taping) return;
  shared->watched_ops = 0;
  if (rules().may_skip_checks(0)) start_tape();
}

bool settle() {
  bool was_sound = false;
  or_disable([&] {
    TapePtr tape = take_tape();
    was_sound = tape && end_tape(std::move(tape), {});
  });
  recall_nodes();
  return was_sound;
}

bool cut_tape() {
  if (!is_on || shared->is_capturing) return true;
  if (tapes_only_devices) {
    // Each cut waits for the GPU, and would keep a job's collectives from overlapping with its work.
    disable("sharded tensors");
    return true;
  }
  const bool knows_results = Tape::follows_host_results.exchange(true);
  if (!shared->is_taping) return true;
  if (!knows_results) {
    wake();  // this tape has no list of its results, so only a replay can check them
    return false;
  }
  const bool is_sound = settle();
  if (is_sound) start_tape();
  return is_sound;
}

bool is_thread_paused() {
  return (!c10::impl::tls_is_dispatch_key_included(kKey) || is_thread_only_shadowed()) && !is_hiding_update;
}

bool check(Tensors sinks) {
  if (is_thread_paused()) return true;
  stop_hiding();
  if (has_subclass(sinks) && !cut_tape()) return false;
  return !is_on || look(kWhynanAnyNonFinite, sinks);
}

bool before_backward(Tensors roots) {
  const bool is_sound = check(roots);
  if (!shared->is_taping) recall_nodes();
  if (const std::lock_guard lock(shared->mutex); shared->tape) shared->tape->note_leaves_under(roots);
  return is_sound;
}

void flag_writes(c10::StorageImpl* storage) {
  if (!is_on) return;
  constexpr size_t kAddedBetweenPurges = 256;
  const std::lock_guard lock(shared->mutex);
  static size_t added = 0;
  if (++added % kAddedBetweenPurges == 0)
    std::erase_if(shared->lent, [](const auto& entry) { return entry.second.expired(); });
  shared->lent.try_emplace(storage, c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage));
  shared->has_lent = true;
}

bool flag_roots(Tensors roots) {
  if (!are_readable(roots) || !shared->is_taping || !std::ranges::all_of(roots, &at::Tensor::is_cuda))
    return false;
  flags().add(kWhynanInResult, roots);
  std::vector<at::Tensor> kept = roots.vec();
  const std::lock_guard lock(shared->mutex);
  if (shared->tape) shared->tape->note_leaves_under(roots);
  kept.swap(shared->flagged_roots);
  return true;
}

bool after_backward(Tensors given, bool keeps_graph) {
  if (!is_on) return true;
  std::vector<at::Tensor> gradients = given.vec();
  std::vector<at::Tensor> weights;
  if (const std::lock_guard lock(shared->mutex); shared->tape) weights = shared->tape->leaves();
  for (const at::Tensor& weight : weights) {
    if (weight.grad().defined()) gradients.push_back(weight.grad());
  }
  if (tapes_only_devices) std::erase_if(gradients, std::mem_fn(&at::Tensor::is_cpu));
  if (has_subclass(gradients) && !cut_tape()) return false;
  std::erase_if(gradients, [](const at::Tensor& gradient) { return has_subclass(gradient); });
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
  if (has_subclass(weights)) return cut_tape(), settle(), false;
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
  if (tapes_only_devices && !std::ranges::all_of(weights, &at::Tensor::is_cuda)) is_ordinary = false;
  if (!rules().may_hide_update() || !is_ordinary || !c10::impl::tls_is_dispatch_key_included(kKey))
    return false;
  if (shadow::is_following()) {
    is_thread_only_shadowed() = true;
  } else {
    c10::impl::tls_set_dispatch_key_included(kKey, false);
  }
  return is_hiding_update = true;
}

bool after_update(Tensors weights, Tensors state) {
  stop_hiding();
  if (!tapes_only_devices) forget_unpinned_records();  // there the tape that followed has done so
  const bool are_weights_sound = look(kWhynanInWeights, weights);
  return look(kWhynanNewInState, state) && are_weights_sound;
}

bool flag_update(Tensors weights, Tensors state) {
  stop_hiding();
  flags().add(kWhynanInWeights, weights);
  flags().add(kWhynanInOptimizerState, state);
  flags().launch();
  return true;
}

bool were_updates_sound() {
  if (shared->is_capturing) return true;  // a wait would spoil the capture, and the flags last
  return flags().read(only(kWhynanInWeights) | only(kWhynanInOptimizerState)) == 0;
}

// It is never repeated. What it sends must have its origins by now, and what it brings is read as it is.
void before_collective(const Arguments& arguments) {
  if (shared->is_capturing) {
    const std::lock_guard lock(shared->mutex);
    if (shared->graph) shared->graph->prepare(arguments);
  }
  if (!shared->is_taping) return;
  or_disable([&] {
    look(kWhynanNewInState, inputs_of(arguments, is_read_or_written));
    const std::lock_guard lock(shared->mutex);
    if (shared->tape)
      arguments.for_each_written([](const at::Tensor& tensor, uint32_t) { shared->tape->retire(tensor); });
  });
}

void begin_capture() {
  const std::lock_guard lock(shared->mutex);
  shared->graph = std::make_unique<CapturedGraph>();
  shared->is_capturing = true;
}

std::unique_ptr<CapturedGraph> end_capture() {
  std::unique_lock lock(shared->mutex);
  shared->is_capturing = false;
  std::unique_ptr<CapturedGraph> graph = std::move(shared->graph);
  lock.unlock();
  forget_unpinned_records();
  if (!is_on) return nullptr;  // its ops were not taped
  if (graph) graph->end_capture();
  return graph && graph->is_whole() ? std::move(graph) : nullptr;
}

bool after_graph(CapturedGraph& graph, const at::Tensor& random_state) {
  const CapturedGraph::Finding finding = graph.read_flags();
  if (finding >= CapturedGraph::kNewsInOutput) {
    const Rewind rewind(at::globalContext().defaultGenerator(c10::kCUDA), random_state);
    find_origins(&graph.tape, graph.outputs(), finding == CapturedGraph::kNewsInHazard);
    if (!is_on) rules().disabled();
    return false;
  }
  // A result that is non-finite as before still has its origins.
  if (finding == CapturedGraph::kFinite) note_finite(graph.outputs());
  if (finding == CapturedGraph::kAsBefore)
    api->unwatched("runs of a CUDA graph that looked like earlier ones", false);
  rules().skipped_checks(static_cast<int64_t>(graph.tape.size()));
  return true;
}

}  // namespace whynan::torch_adapter::sentinel
